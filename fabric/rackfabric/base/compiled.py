"""The decorator for inner loops. Importing this module imports numba, so do it only when one is needed."""

import os
import stat
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from rackfabric.base import progress

Function = TypeVar("Function", bound=Callable[..., object])


_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without numba's memory runtime, handing an array to a function costs no reference counting.
_NO_ALLOCATION = {**_OPTIONS, "_nrt": False}
# Each `inlined` step, and whether this process has compiled it.
_steps: dict[object, bool] = {}


def compiled(function: Function) -> Function:
    """Compile `function` to machine code on its first call, and keep that code on disk where possible.

    Arithmetic is IEEE, as in NumPy: dividing by zero gives inf or NaN and raises nothing.

    The cache goes beside the source, else in the user's cache folder, else in a private temporary
    folder; with none of them writable, each process compiles for itself. numba notices edits only
    to the file that defines a function, so keep compiled functions that call each other in one file.
    """
    return _cached(function, _OPTIONS)


def compiled_with(*modules: ModuleType) -> Callable[[Function], Function]:
    """Like `compiled`, for a loop that allocates nothing and calls the `inlined` steps of `modules`."""

    def decorate(function: Function) -> Function:
        # The cache file is named after the function, so an edit to any of the modules misses the cache.
        sources = b"".join(Path(str(module.__file__)).read_bytes() for module in modules)
        function.__qualname__ += f"_{zlib.crc32(sources):08x}"
        return _cached(function, _NO_ALLOCATION)

    return decorate


def inlined(function: Function) -> Function:
    """Make `function` a step of a `compiled_with` loop. It must allocate nothing."""
    _steps[function] = False
    return cast(Function, register_jitable(forceinline=True, **_NO_ALLOCATION)(function))


class _CompileProgress(event.Listener):  # type: ignore[misc]
    """Reports progress during a first run, which spends several seconds compiling."""

    def on_start(self, compiling: Any) -> None:
        function = compiling.data["dispatcher"].py_func
        if function in _steps:
            progress.detail("Compiling, on first use only", sum(_steps.values()), len(_steps))
            _steps[function] = True

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompileProgress())


def _cached(function: Function, options: dict[str, object]) -> Function:
    with suppress(RuntimeError):  # numba's way to say that it found no writable folder
        return cast(Function, numba.njit(cache=True, **options)(function))
    folder = _private_folder()
    if folder is not None:
        # numba reads this setting while decorating; other libraries' functions must not inherit it.
        configured, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder
        try:
            with suppress(RuntimeError):
                return cast(Function, numba.njit(cache=True, **options)(function))
        finally:
            numba.config.CACHE_DIR = configured
    return cast(Function, numba.njit(**options)(function))


def _private_folder() -> str | None:
    """Return a temporary folder that only this user can write: a cache holds code that will be run."""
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
