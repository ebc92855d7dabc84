"""Prefect tasks: cache and retry policy around one call each."""
