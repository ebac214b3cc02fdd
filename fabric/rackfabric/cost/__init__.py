"""Prices, the bill of materials, and power."""
