"""Notes about the input, such as a column that was not used. The command shows them; Python gets warnings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class InputNote(UserWarning):
    """Something in the input was understood in a way that its author should know of."""


def note(text: str) -> None:
    if (notes := _collected.get()) is None:
        warnings.warn(text, InputNote, stacklevel=2)
    elif text not in notes:
        notes.append(text)


def so_far() -> list[str]:
    return list(_collected.get() or ())


@contextmanager
def collected() -> Iterator[None]:
    token = _collected.set([])
    try:
        yield
    finally:
        _collected.reset(token)
