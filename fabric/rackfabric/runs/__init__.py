"""The questions that users ask, answered as data: a benchmark, a scenario, a description."""
