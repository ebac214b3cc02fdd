"""Text files in whichever encoding and line ending they were saved."""

import codecs
import stat
from pathlib import Path

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.where import located
from rackfabric.base.units import format_size

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"%PDF-": "a PDF. Give the text file that it was made from",
}
_CONTROLS = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])
_SAMPLE_BYTES = 4096


def read_text(path: str | Path, max_bytes: int = limits.MAX_FILE_BYTES, *, drop_zeros: bool = False) -> str:
    """Return the text of a file or a pipe, without byte order marks and with Unix line endings.

    A file with NUL bytes is refused as binary, unless `drop_zeros` is set. That option is for logs, where
    several processes writing at once can leave runs of NULs.
    """
    with located(path):
        text = _decode(_read_bytes(Path(path), max_bytes), drop_zeros)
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
            data = file.read(max_bytes + 1)  # A pipe has no size to ask for.
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the file: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > max_bytes:
        raise too_large
    return data


def _decode(data: bytes, drop_zeros: bool) -> str:
    for magic, kind in _BINARY_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"this is not a text file but {kind}.")
    wide = _wide_encoding(data)
    text = data.decode(wide, errors="replace") if wide else _decode_narrow(data)
    text = text.replace("\0", "") if drop_zeros else text
    sample = text[:_SAMPLE_BYTES].encode()
    if "\0" in text or len(sample.translate(None, _CONTROLS)) < 0.98 * len(sample):
        raise InputError("this is not a text file: it holds binary data. Save it as UTF-8 text.")
    return text


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Mostly ASCII text in UTF-16 has a zero in every other byte.
    sample = data[:_SAMPLE_BYTES]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > len(sample) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode_narrow(data: bytes) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
