"""Scenario files: a cluster, faults, jobs and benchmarks, built into jobs."""
