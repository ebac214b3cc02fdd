"""Find the presets and scenarios that come with rackfabric, and the files that other files name."""

import os
from pathlib import Path
from typing import Literal

from rackfabric.base.errors import InputError, choose

Kind = Literal["topologies", "scenarios"]
_SINGULAR = {"topologies": "topology", "scenarios": "scenario"}
_PACKAGE = Path(__file__).resolve().parents[2]


def folder(kind: Kind) -> Path:
    """Return the folder of shipped files: inside an installed package, or at the top of a checkout."""
    installed = _PACKAGE / kind
    return installed if installed.is_dir() else _PACKAGE.parents[1] / kind


def names(kind: Kind) -> list[str]:
    """Return the names of the shipped files, sorted."""
    return sorted(path.stem for path in folder(kind).glob("*.toml"))


def find(kind: Kind, name_or_path: str | Path, base: Path | None = None) -> Path:
    """Return the file of a shipped name, or of a path relative to the folder `base`.

    A bare name means the shipped file if there is one, so "helios" means the same in every folder and a
    user's own helios.toml can extend it.
    """
    text = str(name_or_path).strip()
    path = resolve(name_or_path, base)
    try:
        return folder(kind) / f"{choose(_SINGULAR[kind], text, names(kind))}.toml"
    except InputError:
        if _exists(path) and not path.is_dir():
            return path
        if text and _exists(Path(f"{path}.toml")):
            return Path(f"{path}.toml")
        if text.lower().removesuffix(".toml") in names(kind):
            return folder(kind) / text.lower()
        if text and _exists(path):
            raise InputError(f"{path}: this is a folder. Name a file in it.") from None
        if "/" in text or "\\" in text or path.suffix[1:].isalpha():
            raise InputError(f"{path}: no such file. Check the path.") from None
        raise


def resolve(path_text: str | Path, base: Path | None = None) -> Path:
    """Return the path that a user wrote, perhaps with `~` or backslashes, relative to the folder `base`."""
    base = base or Path()
    text = str(path_text)
    if not text.isprintable() and any(c < " " for c in text):
        raise InputError(
            f"the path {text[:200]!r} holds a control character. In double quotes a backslash starts an "
            "escape, so use forward slashes or single quotes."
        )
    if _exists(base / text):
        return base / text
    return base / os.path.expanduser(text.strip().replace("\\", "/"))  # noqa: PTH111 (pathlib's raises)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib's raises for a name that is too long)
