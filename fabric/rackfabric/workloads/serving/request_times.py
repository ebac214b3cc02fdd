"""When each request of a run arrived, got its first token and ended."""

from math import inf
from typing import NamedTuple

from rackfabric.base.arrays import Bools, Floats, Ints


class RequestTimes(NamedTuple):
    """Each request's times; inf for what had not happened when the run stopped."""

    arrival_s: Floats
    first_token_s: Floats
    end_s: Floats
    mean_batch: float  # of a replica, over the steps in which it decodes
    fullest_cache: float  # as a share of the room for it
    waited_for_cache: bool
    events: int  # a measure of what the run cost

    def waits_s(self, chosen: Bools) -> Floats:
        """Return some requests' times to the first token."""
        return self.first_token_s[chosen] - self.arrival_s[chosen]

    def per_token_s(self, chosen: Bools, output_tokens: Ints) -> Floats:
        """Return the time for each later token, of those chosen requests that have any."""
        chosen = chosen & (output_tokens > 1)
        return (self.end_s[chosen] - self.first_token_s[chosen]) / (output_tokens[chosen] - 1)

    @property
    def request_s(self) -> float:
        """The mean time of the requests that ended."""
        has_ended = self.end_s < inf
        return float((self.end_s[has_ended] - self.arrival_s[has_ended]).mean())
