"""What is particular to an engine. It drives the agents, and holds no checking logic."""
