"""The mode `sparse`: survey each head on a sample of queries, give each its own threshold, and check the result."""
