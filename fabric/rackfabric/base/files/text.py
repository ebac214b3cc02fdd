"""Read text files, whichever encoding and line ending they were saved with, and cache what was parsed."""

import codecs
import math
import stat
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.existing import record_input
from rackfabric.base.units import format_size

_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"%PDF-": "a PDF. Give the text file that it was made from",
}
# With a free choice, charset-normalizer takes the "5 µs" of a Windows file for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def read_text(path: str | Path, max_bytes: int = limits.MAX_FILE_BYTES, *, drop_nuls: bool = False) -> str:
    """Return the text of a file or a pipe, without byte order marks and with Unix line endings.

    A file with NUL bytes is refused as binary, unless `drop_nuls` is set. That option is for logs, where
    several processes writing at once can leave runs of NULs.
    """
    with located(path):
        text = _decode(_read_bytes(Path(path), max_bytes))
        # UTF-16 with no byte order mark arrives with a NUL beside every Latin letter.
        if drop_nuls or 2 * text.count("\0") == len(text):
            text = text.replace("\0", "")
        elif "\0" in text:
            raise InputError("this is not a text file: it holds binary data. Save it as UTF-8 text.")
    # Byte order marks also occur inside concatenated files, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    too_large = InputError(f"the file is larger than the limit of {format_size(max_bytes)} for its kind.")
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError("this is a folder. Name a file in it.")
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise InputError("this is a device, not a file. Name a text file.")
        if status.st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # A pipe's size is not known in advance.
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the file: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > max_bytes:
        raise too_large
    record_input(path)
    return data


def _decode(data: bytes) -> str:
    for signature, kind in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise InputError(f"this is not a text file but {kind}.")
    from charset_normalizer import from_bytes

    # Tables and logs look nothing like prose, and judging them as prose garbles one short UTF-8 file in 50.
    # With a sample of one letter, the library takes the first encoding in which the whole file is valid.
    matches = from_bytes(
        data.removeprefix(codecs.BOM_UTF8),
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    return str(matches.best())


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
