"""Measurements of real clusters: reading them, and holding the model against them."""
