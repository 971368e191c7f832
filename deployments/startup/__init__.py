"""What is settled before a server starts: Ray, the model's files and the machine's limits."""
