"""Resolve the three settings that choose a collective library to one library.

- `library.software` is `today` or `tuned`. It also sets the relay policy and the data mover.
- `library.today` says which library `today` means.
- `library.algorithms` names a library directly, with `all` for tuned software.

The first two only set `library.algorithms`, so that is the one setting from which the choice is read.
"""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, NamedTuple

from rackfabric.base.errors import choose, folded, located
from rackfabric.base.options import SOFTWARES

SOFTWARE, TODAY, ALGORITHMS = "library.software", "library.today", "library.algorithms"
LIBRARY_CHOICES = frozenset((SOFTWARE, TODAY, ALGORITHMS))
ALL_ALGORITHMS = "all"
DEFAULT_TODAY = "nccl"

# Each file of this folder is a library. Settings need only the names, so the files are not imported.
_BACKENDS = Path(__file__).parents[1] / "library" / "backends"
_TUNED_BACKEND = "tuned"
TODAYS_LIBRARIES = tuple(
    file.name
    for file in iter_modules([str(_BACKENDS)])
    if file.name != _TUNED_BACKEND and not file.name.startswith("_")
)


class ImpliedSettings(NamedTuple):
    """The `values` that follow from the setting `source`, and the earlier keys that it makes `outdated`."""

    values: Mapping[str, str]
    source: str = ""
    outdated: tuple[str, ...] = ()


def software_of(algorithms: object) -> str:
    """Return "today" or "tuned" for a value of `library.algorithms`."""
    return "tuned" if folded(str(algorithms)) == ALL_ALGORITHMS else "today"


def backend_of(algorithms: str) -> str:
    """Return the file in `library/backends` for a checked value of `library.algorithms`."""
    return _TUNED_BACKEND if algorithms == ALL_ALGORITHMS else algorithms


def implied_by_choice(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> ImpliedSettings:
    """Return what follows when `later` settings override `earlier` ones. Those in `later` always win."""
    given = {ALGORITHMS: ALL_ALGORITHMS, TODAY: DEFAULT_TODAY, **earlier, **later}
    is_tuned = software_of(given[ALGORITHMS]) == "tuned"
    only_today_is_new = TODAY in later and ALGORITHMS not in later
    today = str(given[TODAY if is_tuned or only_today_is_new else ALGORITHMS]).lower()
    if only_today_is_new:
        with located(TODAY):
            today = choose("library", today, TODAYS_LIBRARIES)

    if SOFTWARE in later:
        with located(SOFTWARE):
            is_today = choose("software", str(later[SOFTWARE]), SOFTWARES) == "today"
        values = {
            TODAY: today,
            ALGORITHMS: today if is_today else ALL_ALGORITHMS,
            "gpu.data_mover": "compute-units" if is_today else "dma",
        }
        # Without `routing.relay`, the software's default relay policy applies.
        outdated = (ALGORITHMS, "gpu.data_mover", "routing.relay")
        return ImpliedSettings(values, f"{SOFTWARE} = {later[SOFTWARE]}", outdated)
    if ALGORITHMS in later:
        return ImpliedSettings({}, outdated=(SOFTWARE,))
    if only_today_is_new and not is_tuned:
        return ImpliedSettings({ALGORITHMS: today}, f"{TODAY} = {today}")
    return ImpliedSettings({})
