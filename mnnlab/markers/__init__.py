"""Differential expression, its comparison between methods, and enrichment."""
