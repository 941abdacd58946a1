"""Takes suspects out of rotation in Kubernetes. It needs the `quarantine` extra."""
