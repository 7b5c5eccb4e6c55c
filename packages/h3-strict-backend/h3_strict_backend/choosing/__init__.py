"""The trials of the backends: when the node runs, and for the mode `fastest`."""
