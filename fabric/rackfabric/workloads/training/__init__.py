"""A training step, and the search for its best layout."""
