"""Builders of jobs: training, serving, replay, and the queue of tenants."""
