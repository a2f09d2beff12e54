"""Patches for Lightning, under its own name and the stand-alone ones."""
