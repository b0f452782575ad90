"""Which optimizer is best for a task, and whether the difference is real."""
