"""`library.software`: one word that sets the algorithms, the relaying and the data mover together."""

from collections.abc import Mapping
from typing import Any

from rackfabric.base.errors import choose
from rackfabric.base.files.where import located
from rackfabric.base.options.common import SOFTWARES

SOFTWARE = "library.software"
# These follow the software, unless they are given beside it or later.
FOLLOWERS = ("library.algorithms", "routing.relay", "gpu.data_mover")


def settings_of(software: Any, earlier: Mapping[str, Any]) -> dict[str, str]:
    """Return what a choice of software sets, given the values so far. The relay follows the algorithms."""
    with located(SOFTWARE):
        software = choose("software", str(software), SOFTWARES)
    algorithms = str(earlier.get("library.algorithms", "all")).lower()
    today = str(earlier.get("library.today", "nccl")) if algorithms == "all" else algorithms
    return {
        "library.today": today,
        "library.algorithms": today if software == "today" else "all",
        "gpu.data_mover": "compute-units" if software == "today" else "dma",
    }
