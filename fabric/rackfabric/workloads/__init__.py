"""Builders of jobs: training, serving and replay."""
