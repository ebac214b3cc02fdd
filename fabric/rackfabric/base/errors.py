"""The library's exceptions, its notes about the input, and the helpers that word them.

Only the command line prints and exits.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class InputNote(UserWarning):
    """Something in the input was understood in a way that its author should know of."""


def note(text: str) -> None:
    """Tell the user how the input was understood: as a collected note, or else as a Python warning."""
    if (notes := _notes.get()) is None:
        warnings.warn(text, InputNote, stacklevel=2)
    elif text not in notes:
        notes.append(text)


def collected_notes() -> list[str]:
    """Return the notes that have been collected so far."""
    return list(_notes.get() or ())


@contextmanager
def collecting_notes() -> Iterator[None]:
    """Collect the notes made inside the block, and issue no warnings for them."""
    token = _notes.set([])
    try:
        yield
    finally:
        _notes.reset(token)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Prefix `where: ` to the message of any InputError raised in the block, unless it is already there."""
    try:
        yield
    except InputError as error:
        if not str(where) or str(error).startswith((f"{where}: ", f"{where}, line ")):
            raise
        raise InputError(f"{where}: {error}") from None


def at_line(path: object, line: int) -> str:
    """Return how messages name a line of a file, counting from 1."""
    return f"{path}, line {line}"


TERMINAL_WIDTH = 100  # The characters in a line of terminal output.
_HARMLESS = "\u00a0\u200c\u200d"  # the non-breaking space, and the joiners that scripts and emoji need


def printable(text: object, keep: str = "") -> str:
    """Return text with control characters escaped, except those in `keep`, so that it is safe to print."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() or c in _HARMLESS or c in keep else repr(c)[1:-1] for c in plain)
