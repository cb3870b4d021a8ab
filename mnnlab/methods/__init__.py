"""The integration methods, their registry, and `integrate`, which runs any of them."""
