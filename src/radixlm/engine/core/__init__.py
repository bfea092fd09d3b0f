"""What runs in the scheduler's process: the step loop, and the work that a request needs before and after it."""
