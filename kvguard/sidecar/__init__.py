"""Checks in a process of their own. A worker keeps only the client, and `kvguard sidecar` does the rest."""
