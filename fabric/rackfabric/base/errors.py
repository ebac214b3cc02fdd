"""The library's exceptions, its notes about the input, and the helpers that word them.

Only the command line prints and exits.
"""

from collections.abc import Iterable
from difflib import get_close_matches


class RackfabricError(Exception):
    """Base of every error that rackfabric raises on purpose."""


class InputError(RackfabricError, ValueError):
    """The input is wrong or past a limit. The command line exits with status 2."""


class NoAnswerError(RackfabricError):
    """The input is valid but has no answer, as when a GPU is cut off. The command exits with status 3."""


def unknown(what: str, given: str, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `choices`, suggesting the nearest."""
    known = list(choices)
    nearest = get_close_matches(given.lower()[:200], known, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listed = ", ".join(known[:24]) + (", ..." if len(known) > 24 else "")
    return InputError(f"unknown {what} {given[:80]!r}.{hint} Choose from: {listed or '(none)'}.")


def folded(name: str) -> str:
    """Return a name without letter case or word separators, so that its spellings compare equal."""
    return "".join(c for c in name.lower() if c not in "-_ ")


def choose(what: str, given: str, choices: Iterable[str]) -> str:
    """Return the choice that `given` spells, whatever its letter case and word separators."""
    known = list(choices)
    for choice in known:
        if folded(choice) == folded(given):
            return choice
    raise unknown(what, given, known)
