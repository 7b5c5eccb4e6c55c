"""What H3 Fit and the planner share: the stages of a job, their memory, and the words for both."""
