"""Compares KV with a recomputation of it. docs/checks.md has the method."""
