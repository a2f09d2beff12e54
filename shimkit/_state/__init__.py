"""Looks at the state of arbitrary objects and of the random generators."""
