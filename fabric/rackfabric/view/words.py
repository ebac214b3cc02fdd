"""Small pieces of the sentences and labels of answers."""

from collections.abc import Iterable, Sequence
from textwrap import wrap

from rackfabric.base.errors import TERMINAL_WIDTH, printable
from rackfabric.base.units import DAY_S, HOUR_S, format_time


def counted(number: int, noun: str) -> str:
    """Return "1 rack" or "1,400 racks"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if noun.endswith('ch') else 's'}"


def shortened(text: str, width: int = 48) -> str:
    """Cut users' text to `width` characters. The middle goes, since names often differ only at their ends."""
    if len(text) <= width:
        return text
    head, tail = text[: width - width // 3 - len("...")], text[-(width // 3) :]
    return f"{head.rsplit(' ', 1)[0]}...{tail.split(' ', 1)[-1]}"


def band_in_words(low_s: float, high_s: float) -> str:
    """Return an error band as "1.04 ms to 6.37 ms", or nothing if its ends read the same."""
    low, high = (format_time(float(f"{end_s:.3g}")) for end_s in (low_s, high_s))
    return f"{low} to {high}" if high_s > low_s and low != high else ""


def time_unit(longest_s: float) -> tuple[str, float]:
    """Return the unit that suits a linear axis of times, and how many of it make a second."""
    units = ("days", 1 / DAY_S), ("h", 1 / HOUR_S), ("min", 1 / 60), ("s", 1.0), ("ms", 1e3)
    return next(((name, per_s) for name, per_s in units if longest_s * per_s >= 2), ("us", 1e6))


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Return "a, b and 3 more", with at most so many of the names."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


class MinorNote(str):
    """A note that a full screen may leave to --details, since it changes no conclusion. No other is cut."""


def note_lines(notes: Iterable[str], width: int = TERMINAL_WIDTH) -> list[str]:
    """Return notes as they are printed. A path or a flag is never split, so that it can be copied."""
    return [
        line
        for text in notes
        for line in wrap(
            f"Note: {printable(text)}",
            width,
            subsequent_indent="  ",
            break_on_hyphens=False,
            break_long_words=False,
        )
    ]
