"""The numbers that a training loop logs. What a step has measured in any case is reused."""
