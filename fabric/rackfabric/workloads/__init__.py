"""Models, layouts and traffic generators, as compute and collectives with dependencies."""
