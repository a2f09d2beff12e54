"""One reader for each trainer's files. Each `read` returns None for a folder of another kind."""
