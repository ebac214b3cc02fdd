"""Add the location in the input to error messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from rackfabric.base.errors import InputError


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
