"""Reads KV as people and stores save it, a window at a time, for `kvguard scan` and `kvguard diff`."""
