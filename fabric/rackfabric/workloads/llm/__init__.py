"""Language models: shapes, layouts and memory, built into jobs."""
