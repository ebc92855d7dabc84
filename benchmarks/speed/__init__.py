"""tuneloop's speed beside its peers'. `python -m benchmarks.speed --help` says how to run it."""
