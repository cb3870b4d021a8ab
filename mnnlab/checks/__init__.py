"""Diagnostics of a run: whether correction was needed, and whether it preserved the biology."""
