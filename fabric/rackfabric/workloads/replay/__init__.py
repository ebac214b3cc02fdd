"""A recorded job as a workload."""
