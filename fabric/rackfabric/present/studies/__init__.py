"""Sweeps, plans and failure trials as answers."""
