"""What all nodes share: the stages of a job and their memory, one report of them, its remedies, and its summary."""
