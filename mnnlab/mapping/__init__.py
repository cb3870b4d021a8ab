"""Reference mapping: embed query cells in a finished run, transfer labels and score them."""
