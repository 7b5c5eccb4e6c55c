"""What shows which kernel ran, and how right its answer was."""
