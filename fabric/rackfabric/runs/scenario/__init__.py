"""Scenarios: a cluster, faults, jobs and benchmarks in one file."""
