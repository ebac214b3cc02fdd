"""The decorator for inner loops. Importing this module imports numba, so do it only when one is needed."""

import os
from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def compiled(function: Function) -> Function:
    """Compile `function` to machine code on its first call, and keep that code on disk where possible.

    Arithmetic is IEEE, as in NumPy: dividing by zero gives inf or NaN and raises nothing.

    The cache goes beside the source, else in the user's cache folder, else in a private temporary
    folder; with none of them writable, each process compiles for itself. numba notices edits only
    to the file that defines a function, so keep compiled functions that call each other in one file.
    """
    return _with_cache(function) or _with_private_cache(function) or _jit(function, cache=False)


def _jit(function: Function, *, cache: bool) -> Function:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(cache=cache, **options)(function))


def _with_cache(function: Function) -> Function | None:
    try:
        return _jit(function, cache=True)
    except RuntimeError:  # numba's way to say that it found no writable folder
        return None


def _with_private_cache(function: Function) -> Function | None:
    folder = _private_folder()
    if folder is None:
        return None
    # numba reads this setting while decorating; other libraries' functions must not inherit it.
    configured, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder
    try:
        return _with_cache(function)
    finally:
        numba.config.CACHE_DIR = configured


def _private_folder() -> str | None:
    """Return a temporary folder that only this user can write: a cache holds code that will be run."""
    import stat
    import tempfile
    from pathlib import Path

    if not hasattr(os, "getuid"):
        return None
    try:
        folder = Path(tempfile.gettempdir()) / f"rackfabric-cache-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return str(folder) if private else None
