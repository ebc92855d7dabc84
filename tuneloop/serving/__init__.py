"""Uses registered models: once from the command line, or behind a server that follows an alias."""
