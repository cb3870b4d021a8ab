"""Quality control, and the preprocessing from counts to PCs that every method shares."""
