"""Guards requests for any engine, and imports none. docs/architecture.md says how to add an engine."""
