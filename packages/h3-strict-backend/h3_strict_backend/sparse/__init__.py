"""The mode `sparse`: put like rows together, compute the part that matters, and check the answer."""
