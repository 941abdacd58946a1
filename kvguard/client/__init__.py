"""Tests a running server from outside, as one of its clients. Nothing here imports torch."""
