"""Connects the agents to serving engines."""
