"""Read text files, whichever encoding and line ending they were saved with, and cache what was parsed."""

import codecs
import math
import stat
from contextlib import suppress
from pathlib import Path

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.where import located
from rackfabric.base.units import format_size

_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"%PDF-": "a PDF. Give the text file that it was made from",
}
# With a free choice, charset-normalizer takes the "5 µs" of a Windows file for Chinese. Latin-1 fits any
# bytes, and is decoded as its Windows superset, as browsers do.
_OTHER_ENCODINGS = {
    "utf_16": "utf_16",
    "utf_16_le": "utf_16_le",
    "utf_16_be": "utf_16_be",
    "utf_32": "utf_32",
    "latin_1": "cp1252",
}
_SAMPLE_BYTES = 65_536


def read_text(path: str | Path, max_bytes: int = limits.MAX_FILE_BYTES, *, drop_nuls: bool = False) -> str:
    """Return the text of a file or a pipe, without byte order marks and with Unix line endings.

    A file with NUL bytes is refused as binary, unless `drop_nuls` is set. That option is for logs, where
    several processes writing at once can leave runs of NULs.
    """
    with located(path):
        text = _decode(_read_bytes(Path(path), max_bytes), drop_nuls)
        if drop_nuls:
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
    return data


def _decode(data: bytes, drop_nuls: bool) -> str:
    for signature, kind in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise InputError(f"this is not a text file but {kind}.")
    has_nuls = b"\0" in data  # Every line of UTF-16 has one.
    # Valid UTF-8 is never left to a guess, which would garble about 1 in 25 short texts.
    with suppress(UnicodeDecodeError):
        if drop_nuls or not has_nuls:
            return data.decode("utf-8")
    from charset_normalizer import from_bytes

    guess = from_bytes(
        data[:_SAMPLE_BYTES],
        cp_isolation=list(_OTHER_ENCODINGS),
        cp_exclusion=[] if has_nuls else ["utf_16_le", "utf_16_be"],
        threshold=math.inf,  # Tables and logs look nothing like prose.
        preemptive_behaviour=False,
    )[0]
    return data.removeprefix(codecs.BOM_UTF8).decode(_OTHER_ENCODINGS[guess.encoding], errors="replace")
