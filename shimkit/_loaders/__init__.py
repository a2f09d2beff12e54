"""A loader's position in its data, for every trainer. See docs/checkpoints.md."""
