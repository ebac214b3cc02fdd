"""When flows finish if they share resources max-min fairly. The solver knows no GPUs and no links."""

from rackfabric.solver.batch import finish_times

__all__ = ["finish_times"]
