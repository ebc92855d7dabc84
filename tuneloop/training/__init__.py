"""The training worker: one loop, which recipes and strategies plug into."""
