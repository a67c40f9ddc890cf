"""What a task is, and where its arrays lie: on which devices, and in which memory."""
