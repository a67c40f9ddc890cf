"""The way of one gradient: its plan, the guards, a body, a job, and the work that runs it."""
