"""Notes about the input, such as a column that was not used. The command shows them; Python gets warnings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class InputNote(UserWarning):
    """Something in the input was understood in a way that its author should know of."""


def note(text: str) -> None:
    """Tell the user how the input was understood: as a collected note, or else as a Python warning."""
    if (notes := _notes.get()) is None:
        warnings.warn(text, InputNote, stacklevel=2)
    elif text not in notes:
        notes.append(text)


def so_far() -> list[str]:
    """Return the notes that have been collected so far."""
    return list(_notes.get() or ())


@contextmanager
def collected() -> Iterator[None]:
    """Collect the notes made inside the block, and issue no warnings for them."""
    token = _notes.set([])
    try:
        yield
    finally:
        _notes.reset(token)
