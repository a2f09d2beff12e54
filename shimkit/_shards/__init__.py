"""Who has run out of data."""
