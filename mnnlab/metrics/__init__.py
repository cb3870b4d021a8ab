"""Metrics of batch mixing and biological conservation, one family per module."""
