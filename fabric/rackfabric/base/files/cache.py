"""Read each file that a scenario names only once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

_T = TypeVar("_T")


@dataclass
class FileCache:
    """The parsed contents of files, so that each is read once. Paths are relative to `base`.

    A cache pickles with its contents, so a worker on another machine does not need the files.
    """

    base: Path = Path()
    read: dict[Hashable, object] = field(default_factory=dict)

    def get(self, key: Hashable, read: Callable[[Path], _T]) -> _T:
        """Return what `read(base)` returned the first time that `key` was asked for."""
        if key not in self.read:
            self.read[key] = read(self.base)
        return cast(_T, self.read[key])
