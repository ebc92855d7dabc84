"""What judges a response: a classifier, a reward model, or a function."""
