"""How two designs compare, and whether they tie. Sweeps and plans both decide that here.

The ratio of their figures has a band, from which the errors that the designs share have dropped out.
"""

from collections import defaultdict
from math import log
from typing import NamedTuple

from rackfabric.cost.materials import Bill
from rackfabric.engine.job_band import weighted_sum
from rackfabric.library.band import Errors, band_factors
from rackfabric.view.table import Row

LEAST_DIFFERENCE = 0.0005  # Predicted figures that differ by a smaller share count as the same.
_ROUNDING = 1e-9  # A band that ends at exactly 1 must not miss it through floating-point error.
_MOST_IN_PERCENT = 2  # A greater ratio reads better as a multiple.


class Estimate(NamedTuple):
    """A figure above zero, and its errors."""

    value: float
    errors: Errors

    @property
    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, weighted_sum([(-1, self.errors)]))

    def over(self, other: "Estimate") -> "Ratio":
        ratio = self.value / other.value
        low, high = band_factors(weighted_sum([(1, self.errors), (-1, other.errors)]))
        return Ratio(ratio, low * ratio, high * ratio)


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low)

    @property
    def is_too_close(self) -> bool:
        """Whether either figure might be the greater, or they hardly differ."""
        return self.low - _ROUNDING <= 1 <= self.high + _ROUNDING or abs(self.value - 1) < LEAST_DIFFERENCE

    def change_in_words(self, more: str, less: str) -> str:
        """Return "4 to 7% more" or "2% less", with these two words, or else "too close to call"."""
        if self.is_too_close:
            return "too close to call"
        if self.value > 1:
            return f"{_span(100 * (self.low - 1), 100 * (self.high - 1))}% {more}"
        return f"{_span(100 * (1 - self.high), 100 * (1 - self.low))}% {less}"

    def speed_in_words(self) -> str:
        """Describe a ratio of speeds. Being 50% slower means taking 1.5 times as long."""
        if self.is_too_close:
            return "too close to call"
        gap, word = (self, "faster") if self.value > 1 else (self.inverse, "slower")
        if gap.value > _MOST_IN_PERCENT:
            return f"{gap.low:,.1f} to {gap.high:,.1f} times {word}".removeprefix(f"{gap.high:,.1f} to ")
        return gap.change_in_words(word, word)

    def tie_in_words(self, less: str, more: str, same: str) -> str:
        """Describe the band of a ratio that is too close to call, as "from 2% slower to 3% faster"."""
        below, above = (100 * max(end - 1, 0.0) for end in (1 / self.low, self.high))
        if max(below, above) < 100 * LEAST_DIFFERENCE:
            return same
        return f"from {percent_text(below)}% {less} to {percent_text(above)}% {more}"

    def as_cell(self) -> str:
        value, low, high = (
            f"{number:,.0f}" if number >= 1000 else f"{number:#.3g}".rstrip(".") for number in self
        )
        return value if low == high else f"{value} ({low} to {high})"


def tied_with_best(value: float, best: float, margin: float = LEAST_DIFFERENCE) -> float:
    """Return the value to sort a design by, where less is better. Callers break ties by the price.

    A design that is behind the `best` by at most the share `margin` takes the best's value.
    """
    return without_rounding_error(best if best < value <= best + margin * abs(best) else value)


def without_rounding_error(value: float) -> float:
    return float(f"{value:.12g}")


def price_swings(bill: Bill) -> dict[str, tuple[float, float]]:
    """Return what each kind of price that has a range adds to a bill at its low end and at its high end."""
    swings: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for item in bill.items:
        if item.price_range:
            low, high = (item.count * (price - item.unit_price) for price in item.price_range)
            swings[item.kind] = swings[item.kind][0] + low, swings[item.kind][1] + high
    return dict(swings)


def price_errors(bill: Bill, cost: float, system: str) -> Errors:
    """Return what each kind of price does to a `cost` that includes the bill. GPUs are priced by system."""
    return {
        f"{system} GPUs" if kind == "gpu" else kind: (log(max(1 + low / cost, 1e-9)), log(1 + high / cost))
        for kind, (low, high) in price_swings(bill).items()
    }


def ratio_columns(ratio: Ratio | None) -> Row:
    return dict(zip(("ratio", "ratio_low", "ratio_high"), ratio or (None,) * 3, strict=True))


def _span(low: float, high: float) -> str:
    first, last = percent_text(low), percent_text(high)
    return first if first == last else f"{first} to {last}"


def percent_text(number: float) -> str:
    """Write a percentage as a whole number or, if it is small, with a digit that tells."""
    return f"{number:,.0f}" if number >= 2 else f"{round(number, 1 if number >= 0.1 else 2):g}"
