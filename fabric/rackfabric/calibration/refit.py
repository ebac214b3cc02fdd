"""`fit`: fit the shipped presets to the published sweeps.

The priors for times are those that NCCL 2.30 uses to rank its algorithms (src/graph/tuning.cc), minus the
time on the wire. The priors for efficiencies come from NCCL's usable link rates and from the plateaus in Stas
Bekman's Machine Learning Engineering. A spread of 0.5 means "likely within a factor of 1.6".
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import tomlkit

from rackfabric.base import progress
from rackfabric.base.files import shipped
from rackfabric.base.files.text import read_text
from rackfabric.base.files.write import write_text
from rackfabric.calibration.fit import Observation, Parameter, fit
from rackfabric.calibration.predict import Predictor, RoutedSetup
from rackfabric.calibration.sweeps import MeasuredSweep
from rackfabric.calibration.table import publishers, read_sweeps
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table

# The parameters: which presets share each one, and its prior

_US = 1e-6
AMPERE = ("a100", "polaris")
HOPPER = ("h100", "h200", "h800")
BLACKWELL = ("b200", "gb200-nvl72", "gb300-nvl72")
INSTINCT = ("mi300x", "mi355x")

_NETWORK_STEPS = (
    *("library.scale_out_step", "library.low_latency_scale_out_step"),
    *("library.network_ring_step", "library.bulk_network_ring_step"),
)


@dataclass(frozen=True)
class Vendor:
    """Presets that run one library, and so are fitted together."""

    families: tuple[tuple[str, ...], ...]
    parameters: tuple[Parameter, ...]

    @property
    def systems(self) -> tuple[str, ...]:
        return sum(self.families, ())


def _vendor_parameters(scope: tuple[str, ...]) -> list[Parameter]:
    """Return the parameters that all of a vendor's presets share, because few sweeps cross a network."""
    return [
        Parameter("library.scale_out_step", scope, 12 * _US, 0.12),
        Parameter("library.low_latency_scale_out_step", scope, 5 * _US, 0.12),
        Parameter("library.scale_up_message", scope, 0.2 * _US, 0.7),
        Parameter("library.two_network_efficiency", scope, 0.96, 0.06),
    ]


def _family_parameters(scope: tuple[str, ...], launch_s: float) -> list[Parameter]:
    return [
        Parameter("library.launch", scope, launch_s, 0.2),
        Parameter("library.scale_up_step", scope, 2.5 * _US, 0.4),
        Parameter("library.low_latency_scale_up_step", scope, 0.3 * _US, 0.7),
        Parameter("library.low_latency_efficiency", scope, 0.4, 0.3),
        Parameter("library.ramp", scope, 4 * _US, 1.0),
        Parameter("library.own_piece_cost", scope, 0.2, 0.7),
        Parameter("library.exchange_efficiency", scope, 0.95, 0.04),
    ]


def _nccl_network_parameters(scope: tuple[str, ...], spread: float = 1.0) -> list[Parameter]:
    """Return the costs of NCCL's work between domains, with priors `spread` times as wide as usual."""
    return [
        Parameter("library.network_ring_step", scope, 1.5 * _US, 0.7 * spread),
        Parameter("library.bulk_network_ring_step", scope, 5 * _US, 0.7 * spread),
        Parameter("library.scale_out_message", scope, 1 * _US, 0.3 * spread),
        Parameter("library.network_exchange_efficiency", scope, 0.95, 0.04 * spread**2),
    ]


_NVIDIA = AMPERE + HOPPER + BLACKWELL
VENDORS = (
    Vendor(
        (AMPERE, HOPPER, BLACKWELL),
        (
            *_vendor_parameters(_NVIDIA),
            *_nccl_network_parameters(_NVIDIA),
            # Slingshot is driven through libfabric, and this machine's NICs hang off its CPU.
            *_nccl_network_parameters(("polaris",), spread=3),
            Parameter("scale_out.efficiency", ("polaris",), 0.9, 0.3),
            Parameter("library.scale_out_step", ("polaris",), 12 * _US, 0.5),
            Parameter("library.low_latency_scale_out_step", ("polaris",), 5 * _US, 0.5),
            # The prior comes from 384 GB/s measured where 640 were expected.
            Parameter("library.ll128_efficiency", BLACKWELL, 0.6, 0.15, is_fitted_between_domains=True),
            *(p for family in (AMPERE, HOPPER, BLACKWELL) for p in _family_parameters(family, 10 * _US)),
            Parameter("scale_up.efficiency", AMPERE, 0.8, 0.04),
            Parameter("scale_up.efficiency", HOPPER, 0.82, 0.04),
            Parameter("scale_up.efficiency", BLACKWELL, 0.78, 0.04),
            Parameter("library.in_switch_efficiency", HOPPER, 0.85, 0.06),
            Parameter("library.in_switch_efficiency", BLACKWELL, 0.77, 0.06),
            Parameter("library.in_switch_step", HOPPER + BLACKWELL, 12 * _US, 0.25),
            Parameter("library.in_switch_scaling", BLACKWELL, 0.97, 0.04),
        ),
    ),
    Vendor(
        (INSTINCT,),
        (
            *_vendor_parameters(INSTINCT),
            Parameter("library.network_exchange_efficiency", INSTINCT, 0.95, 0.04),
            *_family_parameters(INSTINCT, 15 * _US),
            Parameter("scale_up.efficiency", ("mi300x",), 0.73, 0.04),
            Parameter("scale_up.efficiency", ("mi355x",), 0.73, 0.04),
        ),
    ),
)

_AMPERE_INSIDE = ("scale_up.efficiency", *(p.key for p in _family_parameters(AMPERE, 0.0)))
_NOT_FROM_POLARIS = (
    *("scale_out.efficiency", "library.network_exchange_efficiency"),  # Its NICs are behind its CPU.
    *("library.scale_up_message", "library.two_network_efficiency"),  # All NVIDIA presets share these.
)
# Presets of hardware that nobody has measured copy their fitted figures from a similar preset. Each entry
# gives that preset, and the figures that are not copied.
COPIED_FIGURES = {
    "vera-rubin-nvl72": ("b200", ()),
    "gh200": ("polaris", (*_AMPERE_INSIDE, *_NOT_FROM_POLARIS)),
    "helios": (
        "mi355x",
        (
            "scale_up.efficiency",
            "library.launch",
            "library.ramp",
            "library.own_piece_cost",
            "library.exchange_efficiency",
        ),
    ),
}


def publisher_factors(publisher: str) -> list[Parameter]:
    """Return one publisher's own factors on the launch cost, the network's latency and the network's rate.

    They are fitted and then discarded. This way a preset reflects a typical publisher, rather than the one
    who published the most sweeps.
    """
    return [
        Parameter("harness", (publisher,), 1.0, 0.5, scales=("library.launch",)),
        Parameter("network", (publisher,), 1.0, 0.5, scales=_NETWORK_STEPS),
        Parameter("hosts", (publisher,), 1.0, 0.08, scales=("library.two_network_efficiency",)),
    ]


# The fit

PresetFigures = dict[str, dict[str, float | str]]
"""For each preset, its fitted figures as they are written."""

# In each size class, all of one publisher's sweeps of one GPU family together weigh this many times a prior.
_PUBLISHER_WEIGHT = 8.0
_KNOWN_SPREAD = 0.003  # the spread of a prior that keeps a figure at the value from the first stage
_PRESETS_SHOWN = ("a100", "h100", "b200", "polaris", "mi300x", "mi355x")  # one of each set of figures


def fit_presets() -> PresetFigures:
    """Return the fitted figures of every preset, including the presets that copy them from another."""
    figures: PresetFigures = {}
    for done, vendor in enumerate(VENDORS):
        progress.report("fits", done, len(VENDORS))
        figures |= fit_vendor(vendor)
    for preset, (original, not_copied) in COPIED_FIGURES.items():
        figures[preset] = {key: value for key, value in figures[original].items() if key not in not_copied}
    return figures


def fit_vendor(vendor: Vendor, without: str | None = None) -> PresetFigures:
    """Fit a vendor's presets to the published sweeps, leaving out those of the publisher `without`."""
    publisher, routed = publishers(), _routed_sweeps(vendor)
    sweeps = [sweep for sweep in sweeps_of(vendor) if publisher[sweep.name] != without]
    family = {system: members for members in vendor.families for system in members}
    counts = Counter((publisher[sweep.name], family[sweep.setup.system]) for sweep in sweeps)
    observations = [
        Observation(
            (sweep.setup.system, publisher[sweep.name]),
            routed[sweep.name],
            sweep.size_bytes,
            sweep.time_s,
            _PUBLISHER_WEIGHT / counts[publisher[sweep.name], family[sweep.setup.system]],
        )
        for sweep in sweeps
    ]
    factors = [factor for name in sorted({name for name, _ in counts}) for factor in publisher_factors(name)]
    with progress.watched_by(None):
        values = _fit_in_two_stages([*vendor.parameters, *factors], observations)
    fitted = list(zip(vendor.parameters, values, strict=False))  # The publishers' factors are dropped.
    return {
        system: {p.key: p.written(value) for p, value in fitted if system in p.scope}
        for system in vendor.systems
    }


def _fit_in_two_stages(parameters: list[Parameter], observations: list[Observation]) -> list[float]:
    """Fit the figures inside a domain first, to sweeps of one domain, so that no network distorts them."""
    inside = [parameter for parameter in parameters if not parameter.is_of_network]
    in_one_domain = [sweep for sweep in observations if sweep.routed.cluster.racks == 1]
    known = dict(zip(inside, fit(inside, in_one_domain).tolist(), strict=True))
    second_stage = [
        replace(p, prior=known[p], spread=_KNOWN_SPREAD) if p in known and not p.scales else p
        for p in parameters
    ]
    values: list[float] = fit(second_stage, observations).tolist()
    return values


def sweeps_of(vendor: Vendor) -> list[MeasuredSweep]:
    return [sweep for sweep in read_sweeps() if sweep.setup.system in vendor.systems]


@lru_cache(maxsize=1)
def _routed_sweeps(vendor: Vendor) -> dict[str, RoutedSetup]:
    """This is cached because every fit that leaves out a publisher uses the same routes."""
    predictor = Predictor(read_topology)
    return {sweep.name: predictor.routed(sweep.setup, sweep.size_bytes) for sweep in sweeps_of(vendor)}


def write_presets(figures: PresetFigures, folder: Path) -> None:
    """Write the shipped presets into `folder` with these figures, keeping their comments and layout."""
    for name, own in figures.items():
        preset = tomlkit.parse(read_text(shipped.find("topologies", name)))
        for key, value in own.items():
            table, _, setting = key.partition(".")
            # A preset that inherits a figure has no entry for it.
            if figure := preset.get(table, {}).get(setting):
                figure["value"] = value
        write_text(folder / f"{name}.toml", preset.as_string())


def fit_answer(figures: PresetFigures) -> Answer:
    presets = {name: read_topology(name).figures for name in figures}
    rows = [
        {"preset": name, "setting": key, "shipped": presets[name][key].value, "fitted": value}
        for name, own in figures.items()
        for key, value in own.items()
    ]
    differing = sum(row["shipped"] != row["fitted"] for row in rows)
    keys = dict.fromkeys(key for own in figures.values() for key in own)
    cells = [[key, *(str(figures[name].get(key, "-")) for name in _PRESETS_SHOWN)] for key in keys]
    return Answer(
        title="The presets, fitted to the published sweeps",
        finding=[f"{differing} of {len(rows)} figures differ from those that are shipped."],
        data={"figures": rows},
        rows=rows,
        tables=[Table("", ["setting", *_PRESETS_SHOWN], cells)],
    )
