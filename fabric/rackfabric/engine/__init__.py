"""Joins collectives, routing and the solver: one clock for all jobs. Nothing here reads or prints."""
