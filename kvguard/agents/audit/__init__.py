"""Compares KV with a recomputation of it. docs/audit.md has the method and its measurements."""
