"""Losses: the half of a recipe that needs torch."""
