"""Says what a resume from a checkpoint would do, from its files alone."""
