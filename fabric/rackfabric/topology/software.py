"""The `[library]` table of a preset, and how its three choices resolve to one collective library.

- `library.software` is `today` or `tuned`. It also sets the relay policy and the data mover.
- `library.today` says which library `today` means.
- `library.algorithms` names a library directly, with `all` for tuned software.

The first two only set `library.algorithms`, so that is the one setting from which the choice is read.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from pkgutil import iter_modules
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from rackfabric.base.errors import InputError, choose, folded, located
from rackfabric.base.files.schema import Model, Rate, Share, Size, Time, one_of
from rackfabric.base.options import SOFTWARES
from rackfabric.topology.figure_types import COST, EXPERT_COST, NETWORK_COST, Efficiency, PositiveShare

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


NCCL_ALGORITHMS = ("ring", "tree", "nvls", "nvlstree", "pat", "collnetdirect", "collnetchain")
NCCL_PROTOCOLS = ("ll", "ll128", "simple")
_NCCL_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")
# TOML has no null. This word stands for it, so that a file can remove a figure that it inherits.
NONE = "none"


@cache
def allowed_by(text: str, collective: str, names: tuple[str, ...]) -> frozenset[str]:
    """Return the `names` that a list such as NCCL_ALGO="ring;allreduce:^tree" leaves for a collective."""
    allowed = frozenset(names)
    for part in filter(None, text.lower().replace(" ", "").split(";")):
        scope, _, listed = part.rpartition(":")
        chosen = {choose("name", name, names) for name in listed.removeprefix("^").split(",")}
        if not scope or choose("collective", scope, _NCCL_COLLECTIVES) == collective.replace("-", ""):
            allowed = frozenset(set(names) - chosen if listed.startswith("^") else chosen)
    return allowed


def _list_of(names: tuple[str, ...]) -> AfterValidator:
    def checked(text: str) -> str:
        allowed_by(text, "", names)
        return text

    return AfterValidator(checked)


def _none_from_word(given: object) -> object:
    return None if isinstance(given, str) and given.strip().lower() == NONE else given


_OR_NONE = BeforeValidator(_none_from_word)

NEWEST_VERSION = "2.30"  # the newest NCCL and RCCL whose rules are modelled
_VERSION = re.compile(r"(?:[nr]ccl\s*)?v?(\d{1,2}\.\d{1,3}(?:\.\d{1,3})?)(?:[-+.,\s].*)?")
_VERSION_CODE = re.compile(r"(\d)(\d\d)(\d\d)")  # as ncclGetVersion returns it


def library_version(given: object) -> str:
    """Return a version such as "2.27.3" from that, from "NCCL 2.27.3+cuda12.8" or from the code 22703."""
    text = str(given).strip().lower()
    if isinstance(given, float) and re.fullmatch(r"\d\.[1-4]", text):
        text += "0"  # As a number, 2.30 has lost its zero. Releases before 2.5 are too old to be meant.
    if code := _VERSION_CODE.fullmatch(text):
        return ".".join(str(int(part)) for part in code.groups())
    if not (found := _VERSION.fullmatch(text)):
        raise InputError(f'{str(given)[:40]!r} is not a version of NCCL or RCCL. Write one such as "2.27".')
    return found[1]


class LibrarySettings(Model):
    """Software costs. `library/` turns them into times, and the docstrings make docs/settings.md.

    A figure that is left out costs nothing, and a protocol whose efficiency is left out, or is "none",
    does not exist.
    """

    # `implied_by_choice` resolves these three, and leaves the chosen library in `algorithms`.
    software: Annotated[str, one_of("software", *SOFTWARES)] | None = None
    """It sets `algorithms` to the library that `today` names, or to `all`."""
    algorithms: Annotated[str, one_of("set of algorithms", ALL_ALGORITHMS, *TODAYS_LIBRARIES)] = (
        ALL_ALGORITHMS
    )
    """This is the library in use."""
    today: Annotated[str, one_of("library", *TODAYS_LIBRARIES)] = DEFAULT_TODAY
    """This is the library that today's software means."""
    version: Annotated[str, BeforeValidator(library_version)] = NEWEST_VERSION
    """The library's version, as in `"2.27"`, by default the newest that is modelled."""

    launch: Annotated[Time, COST] = 0.0
    """The cost of each call."""
    channels: Annotated[int, Field(ge=1, le=1024)] = 64
    """The connections that a ring, tree or relay opens on each hop, by default NCCL's most, 64."""

    scale_up_step: Annotated[Time, COST] = 0.0
    scale_out_step: Annotated[Time, NETWORK_COST] = 0.0
    """The cost of each hop of the bulk protocol. The first is also paid for each further chunk of a
    pipeline."""
    ramp: Annotated[Time, COST] = 0.0
    """Filling and draining chunks makes a bulk transfer of time T take sqrt(`ramp` x T) longer."""

    # The low-latency protocol, which spends bandwidth on flags to save on every step.
    low_latency_efficiency: Annotated[Efficiency | None, COST, _OR_NONE] = None
    low_latency_scale_up_step: Annotated[Time, COST] = 0.0
    low_latency_scale_out_step: Annotated[Time, NETWORK_COST] = 0.0
    """The low-latency protocol's share of the rate, without which there is no such protocol, and its cost for
    each hop."""

    network_ring_step: Annotated[Time, NETWORK_COST] = 0.0
    """The least time of a step on one channel of a ring between domains. Tuned software pays it on each local
    hop."""
    two_network_efficiency: Annotated[Efficiency, NETWORK_COST] = 1.0
    """The share left to a ring, hierarchical or in-switch collective on both networks."""
    scale_up_message: Annotated[Time, COST] = 0.0
    scale_out_message: Annotated[Time, NETWORK_COST] = 0.0
    """The cost of each further peer that a rank addresses in one step."""

    own_piece_cost: Annotated[Share, COST] = 0.0
    """The time to copy a rank's own piece, as a share of the time to send it."""
    tree_efficiency: Annotated[Efficiency, COST] = 1.0
    """The share left to a tree."""
    exchange_efficiency: Annotated[Efficiency, COST] = 1.0
    """The share left to all-to-all, gather, scatter and listed traffic on 8 ranks. A pair loses nothing, and
    more ranks lose more."""

    in_switch_step: Annotated[Time, COST] = 0.0
    in_switch_efficiency: Annotated[Efficiency, COST] = 1.0
    in_switch_scaling: Annotated[PositiveShare, COST] = 1.0
    """For reduction in scale-up switches: the cost of each pass, the share left on up to 8 ranks, and the
    factor for each further doubling."""
    in_network_efficiency: Annotated[Efficiency, NETWORK_COST] = 1.0
    """The share left to the NICs when scale-out switches reduce."""

    # The kernels of expert-parallel libraries. Left out, each of these is that of a typical system.
    dispatch_floor: Annotated[Time, EXPERT_COST] = 25.7e-6
    combine_floor: Annotated[Time, EXPERT_COST] = 21.9e-6
    expert_efficiency: Annotated[Efficiency, EXPERT_COST] = 0.834
    expert_chunk: Annotated[Time, EXPERT_COST] = 6.36e-6
    """For expert kernels: the times with no tokens, the share of the scale-up rate, and the cost of each
    chunk that is passed on."""
    expert_network_floor: Annotated[Time, EXPERT_COST] = 22.9e-6
    expert_network_efficiency: Annotated[Efficiency, EXPERT_COST] = 0.908
    """The expert kernels' further fixed cost between domains, and their share of the NICs' rate."""

    # These apply to today's libraries.
    tuner: Annotated[str, one_of("tuner", "none", "ampere", "hopper", "blackwell")] = "none"
    """NCCL's tables, which cap the channels and choose the algorithm between domains. With `none`, the
    fastest is taken."""
    nccl_algo: Annotated[str, _list_of(NCCL_ALGORITHMS)] = ""
    nccl_proto: Annotated[str, _list_of(NCCL_PROTOCOLS)] = ""
    """As `NCCL_ALGO` and `NCCL_PROTO`, such as `allreduce:tree` or `^ll128`. Any `nccl_algo` turns RCCL's
    direct kernels off."""
    ll128_efficiency: Annotated[Efficiency | None, COST, _OR_NONE] = None
    """LL128's share of the scale-up rate, without which there is no such protocol."""
    network_ring_growth: Annotated[int, Field(ge=1, le=64)] = 1
    bulk_network_ring_step: Annotated[Time, NETWORK_COST] = 0.0
    """The factor on `network_ring_step` on all channels, and the least time of such a step in bulk."""
    network_exchange_efficiency: Annotated[Efficiency | None, NETWORK_COST, _OR_NONE] = None
    """Today's `exchange_efficiency` on the NICs."""
    peer_channel_rate: Annotated[Rate | None, _OR_NONE] = None
    peer_channels: Annotated[Annotated[int, Field(ge=1, le=1024)] | None, _OR_NONE] = None
    """What one channel carries to a peer across the network, and their number. Before version 2.30, send-recv
    gets fewer as the ranks multiply."""
    pxn_from_ranks: Annotated[int, Field(ge=0)] = 0
    """The number of ranks from which sends use PXN. 0 means never."""
    direct_all_reduce_limit: Annotated[Size | None, _OR_NONE] = None
    direct_all_gather_limit: Annotated[Size | None, _OR_NONE] = None
    direct_reduce_scatter_limit: Annotated[Size | None, _OR_NONE] = None
    direct_reduce_scatter_limit_per_rank: Annotated[Size | None, _OR_NONE] = None
    """The sizes up to which RCCL takes its direct kernels."""
    network_all_gather_limit: Annotated[Size | None, _OR_NONE] = None
    network_all_gather_limit_per_domain: Annotated[Size | None, _OR_NONE] = None
    """On 2 to 7 domains, RCCL's all-gather is direct up to the larger of these."""
    retry_interval: Annotated[Time, Field(gt=0)] = 4.3
    retries: Annotated[int, Field(ge=1, le=1000)] = 7
    """How far apart, and how often, today's software tries a dead NIC."""

    band_share: PositiveShare = 1.0
    calibrated_ranks: Annotated[int, Field(ge=0)] = 0
    calibrated_domains: Annotated[int, Field(ge=0)] = 0
    """`calibrate` writes these: the share of the usual error band that is left, and its logs' scale."""

    def is_at_least(self, major: int, minor: int) -> bool:
        """Tell whether the library's version is this one or a later one."""
        return tuple(map(int, self.version.split("."))) >= (major, minor)
