"""Readers for each format, concatenation of samples, metadata, and atomic writes."""
