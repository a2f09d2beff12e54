"""Patches that keep padding out of verl's losses and metrics, and that mend its resumes."""
