"""The node H3 Residency Strategy: what a strategy reserves, and what the node adds to the job's report and summary."""
