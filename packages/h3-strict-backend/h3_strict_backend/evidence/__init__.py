"""What shows which kernel ran and how right it was, and the records of it."""
