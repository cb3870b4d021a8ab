"""Stored runs: the `Result` view, and the data that a run was computed from."""
