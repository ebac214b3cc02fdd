"""Write files atomically, and format results as JSON and CSV."""

import csv
import io
import json
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rackfabric.base.errors import InputError, printable

_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_/-]*")
_LINES_PER_WRITE = 10_000
_FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block does not raise."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} cannot be the name of a file.")
    try:
        if Path(path).is_dir():
            raise InputError(f"{path}: this is a folder. Name a file in it.")
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # A pipe or a device is written to, never replaced.
            return
        target = Path(path).resolve() if Path(path).exists() else Path(path)  # Keep a symlink.
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{secrets.token_hex(6)}.partial{Path(path).suffix}")
        try:
            partial.touch(exist_ok=False)
            yield partial
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()
    except (FileExistsError, NotADirectoryError):
        raise InputError(
            f"{path}: cannot write there, because a file stands where its folder should."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot write the file: {error.strerror or error}.") from None


def write_bytes(path: str | Path, data: bytes) -> None:
    """Write a file, making its folders."""
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_text(path: str | Path, text: str) -> None:
    """Write a UTF-8 file, making its folders. The bytes are the same on every system."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def json_text(data: Any) -> str:
    """Return `data` as indented JSON ending in a newline. NaN or infinity is a bug, and raises."""
    return json.dumps(data, indent=2, allow_nan=False, default=_json_value) + "\n"


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def csv_text(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return the rows as CSV, under a header of all their keys. Text that looks like a formula is escaped."""
    listed = list(rows)
    columns = list(dict.fromkeys(key for row in listed for key in row))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    if columns:
        writer.writerow(map(_csv_value, columns))
        writer.writerows([_csv_value(row.get(column)) for column in columns] for row in listed)
    return out.getvalue()


def write_columns(path: str | Path, columns: Mapping[str, list[Any]]) -> None:
    """Write a long CSV file, column by column. Each column is all text or all numbers."""
    # Most values repeat, so each is formatted only once. The csv module would take twice as long.
    cells = [
        map(cache(_csv_field if column and isinstance(column[0], str) else repr), column)
        for column in columns.values()
    ]
    lines = map(",".join, chain([map(_csv_field, columns)], zip(*cells, strict=True)))
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        while batch := list(islice(lines, _LINES_PER_WRITE)):
            file.write("\n".join([*batch, ""]))


def _csv_field(text: str) -> str:
    if _PLAIN_NAME.fullmatch(text):
        return text
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerow([_csv_value(text)])
    return out.getvalue().removesuffix("\n")


def _csv_value(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return value
    text = json.dumps(value, default=_json_value) if isinstance(value, list | tuple | Mapping) else str(value)
    text = printable(text, keep="\n\t")
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
