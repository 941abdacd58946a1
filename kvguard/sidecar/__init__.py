"""Runs checks in a process of their own. A worker keeps only the client."""
