"""Differential expression and abundance between conditions, with samples as the replicates."""
