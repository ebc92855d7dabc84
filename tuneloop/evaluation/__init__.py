"""Scores a model on test rows, and decides whether it beats another."""
