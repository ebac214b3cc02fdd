"""Running totals of what the jobs of a run ask for, so that many modest ones cannot add up past a limit."""

from dataclasses import dataclass

from rackfabric.base import limits
from rackfabric.base.errors import InputError


@dataclass
class Totals:
    """What all jobs of a run ask for together, so that many modest ones cannot add up past a limit."""

    steps: int = 0
    dependencies: int = 0
    ranks: int = 0

    def add(self, steps: int = 0, dependencies: int = 0, ranks: int = 0) -> None:
        """Count these too, and raise InputError if a total is then past its limit."""
        self.steps += steps
        self.dependencies += dependencies
        self.ranks += ranks
        if self.steps > limits.MAX_TASKS:
            raise InputError(
                f"the jobs and their repeats make {self.steps:,} steps, over the limit of "
                f"{limits.MAX_TASKS:,}. Repeat less."
            )
        if self.dependencies > limits.MAX_DEPENDENCIES:
            raise InputError(
                f"the steps have {self.dependencies:,} dependencies, over the limit of "
                f"{limits.MAX_DEPENDENCIES:,}. Repeat less, or move groups in step with --sharing auto."
            )
        if self.ranks > limits.MAX_NAMED_RANKS:
            raise InputError(
                f"`groups`, `late` and the steps' `ranks` name more ranks in all than the limit of "
                f"{limits.MAX_NAMED_RANKS:,}. Name fewer; steps that share a `group` count it once."
            )
