"""Decorators that compile inner loops with numba. It is slow to import, so import this only when needed."""

import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core import event
from numba.extending import register_jitable

from rackfabric.base import progress

Function = TypeVar("Function", bound=Callable[..., object])


_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without numba's memory runtime, handing an array to a function costs no reference counting.
_NO_ALLOCATION = {**_OPTIONS, "_nrt": False}
# Each `inlined` function, and whether this process has compiled it.
_is_compiled: dict[object, bool] = {}


def compiled(function: Function) -> Function:
    """Compile `function` to machine code on its first call, and keep that code on disk where possible.

    Arithmetic is IEEE, as in NumPy: dividing by zero gives inf or NaN and raises nothing.

    The cache goes beside the source, else in the user's cache folder, else in the user's private runtime
    folder. If none of them is writable, each process compiles for itself. numba notices edits only
    to the file that defines a function, so keep compiled functions that call each other in one file.
    """
    return _cached(function, _OPTIONS)


def compiled_with(*modules: ModuleType) -> Callable[[Function], Function]:
    """Like `compiled`, for a loop that allocates nothing and calls `inlined` functions of `modules`."""

    def decorate(function: Function) -> Function:
        # The cache file is named after the function, so an edit to any of the modules misses the cache.
        sources = b"".join(Path(str(module.__file__)).read_bytes() for module in modules)
        function.__qualname__ += f"_{zlib.crc32(sources):08x}"
        return _cached(function, _NO_ALLOCATION)

    return decorate


def inlined(function: Function) -> Function:
    """Let a `compiled_with` loop inline `function`, which must allocate nothing."""
    _is_compiled[function] = False
    return cast(Function, register_jitable(forceinline=True, **_NO_ALLOCATION)(function))


class _CompileProgress(event.Listener):  # type: ignore[misc]
    """Reports progress during a first run, which spends several seconds compiling."""

    def on_start(self, compiling: Any) -> None:
        function = compiling.data["dispatcher"].py_func
        if function in _is_compiled:
            progress.detail("Compiling, on first use only", sum(_is_compiled.values()), len(_is_compiled))
            _is_compiled[function] = True

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompileProgress())


def _cached(function: Function, options: dict[str, object]) -> Function:
    with suppress(RuntimeError):  # numba raises this if it finds no writable folder.
        return cast(Function, numba.njit(cache=True, **options)(function))
    # numba reads this setting while decorating. Other libraries' functions must not inherit it.
    configured = numba.config.CACHE_DIR
    try:
        # The cache holds code that will be run, so the folder must be private. platformdirs checks that.
        with warnings.catch_warnings(action="ignore", category=platformdirs.RuntimeDirWarning):
            numba.config.CACHE_DIR = platformdirs.user_runtime_dir("rackfabric", ensure_exists=True)
        return cast(Function, numba.njit(cache=True, **options)(function))
    except (OSError, RuntimeError):
        return cast(Function, numba.njit(**options)(function))
    finally:
        numba.config.CACHE_DIR = configured
