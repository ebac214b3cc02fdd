"""One design's figure over another's, with a band from which the errors that they share have dropped out."""

from typing import NamedTuple

from rackfabric.engine.job_band import weighted_sum
from rackfabric.library.band import Errors, band_factors
from rackfabric.view.table import Row

_LEAST_DIFFERENCE = 0.0005
_MOST_IN_PERCENT = 3  # A greater ratio reads better as a multiple.


class Estimate(NamedTuple):
    """A figure above zero, and its errors."""

    value: float
    errors: Errors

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
        return self.low <= 1 <= self.high or abs(self.value - 1) < _LEAST_DIFFERENCE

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

    def tie_in_words(self) -> str:
        """Describe the band of a ratio of speeds that is too close to call."""
        slower, faster = (100 * max(end - 1, 0.0) for end in (1 / self.low, self.high))
        if max(slower, faster) < 100 * _LEAST_DIFFERENCE:
            return "the same speed"
        return f"from {_rounded(slower)}% slower to {_rounded(faster)}% faster"

    def as_cell(self) -> str:
        value, low, high = (
            f"{number:,.0f}" if number >= 1000 else f"{number:#.3g}".rstrip(".") for number in self
        )
        return value if low == high else f"{value} ({low} to {high})"


def ratio_columns(ratio: Ratio | None) -> Row:
    return dict(zip(("ratio", "ratio_low", "ratio_high"), ratio or (None,) * 3, strict=True))


def _span(low: float, high: float) -> str:
    first, last = _rounded(low), _rounded(high)
    return first if first == last else f"{first} to {last}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 2 else f"{round(number, 1 if number >= 0.1 else 2):g}"
