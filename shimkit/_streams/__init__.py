"""A stream's position: walking a pipeline, saving what upstream does not, replaying a shuffle."""
