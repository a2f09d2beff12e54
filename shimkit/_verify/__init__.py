"""The checks of a user's own pipeline. See docs/verify.md."""
