"""`fit`: fit the shipped presets and transports to the published sweeps.

The priors for times are those that NCCL 2.30 uses to rank its algorithms (src/graph/tuning.cc), minus the
time on the wire. The priors for efficiencies come from NCCL's usable link rates and from the plateaus in Stas
Bekman's Machine Learning Engineering. A spread of 0.5 means "likely within a factor of 1.6".
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from rackfabric.base import progress
from rackfabric.base.files import shipped
from rackfabric.base.files.existing import write_output
from rackfabric.base.files.text import read_text
from rackfabric.calibration.fit import FittedSweep, Parameter, figures_of, fit
from rackfabric.calibration.predict import Predictor, RoutedSetup
from rackfabric.calibration.sweeps import MeasuredSweep
from rackfabric.calibration.table import publishers, read_sweeps, sick_sweeps
from rackfabric.topology.presets import Figure, flatten, read_topology
from rackfabric.topology.transports import TRANSPORTS, TRANSPORTS_FILE, transport_tables
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table

# The parameters: which presets or transports share each one, and its prior

_US = 1e-6
AMPERE = ("a100", "polaris")
HOPPER = ("h100", "h200", "h800", "gh200")
BLACKWELL = ("b200", "gb200-nvl72", "gb300-nvl72")
INSTINCT = ("mi300x", "mi355x")
_NVIDIA = AMPERE + HOPPER + BLACKWELL
_FAMILY = {system: family for family in (AMPERE, HOPPER, BLACKWELL, INSTINCT) for system in family}
_MEASURED_TRANSPORTS = ("infiniband", "roce", "slingshot", "efa")

_STEPS = ("library.scale_out_step", "library.low_latency_scale_out_step")
_MESSAGES = ("library.scale_out_message", "library.network_ring_step")
_BULK_GAP = "library.bulk_network_ring_step"
_EXCHANGE = "library.network_exchange_efficiency"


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


def _transport_factors(transport: str, spread: float) -> list[Parameter]:
    """Return how a transport differs from InfiniBand. With no sweeps of its own, it does not."""
    return [
        Parameter("steps", (transport,), 1.0, spread, scales=_STEPS),
        Parameter("messages", (transport,), 1.0, spread, scales=_MESSAGES),
        Parameter("bulk gap", (transport,), 1.0, spread, scales=(_BULK_GAP,)),
        Parameter("exchanges", (transport,), 1.0, spread / 15, scales=(_EXCHANGE,)),
    ]


# The figures inside a domain are fitted to sweeps of one domain, so that no network distorts them.
NVIDIA_PARAMETERS = (
    Parameter("library.scale_up_message", _NVIDIA, 0.2 * _US, 0.7),
    *(p for family in (AMPERE, HOPPER, BLACKWELL) for p in _family_parameters(family, 10 * _US)),
    Parameter("scale_up.efficiency", AMPERE, 0.8, 0.04),
    Parameter("scale_up.efficiency", HOPPER, 0.82, 0.04),
    Parameter("scale_up.efficiency", ("gh200",), 0.82, 0.04),
    Parameter("scale_up.efficiency", BLACKWELL, 0.78, 0.04),
    Parameter("library.in_switch_efficiency", HOPPER, 0.85, 0.06),
    Parameter("library.in_switch_efficiency", BLACKWELL, 0.77, 0.06),
    Parameter("library.in_switch_step", HOPPER + BLACKWELL, 12 * _US, 0.25),
    Parameter("library.in_switch_scaling", BLACKWELL, 0.97, 0.04),
)
AMD_PARAMETERS = (
    Parameter("library.scale_up_message", INSTINCT, 0.2 * _US, 0.7),
    *_family_parameters(INSTINCT, 15 * _US),
    Parameter("scale_up.efficiency", ("mi300x",), 0.73, 0.04),
    Parameter("scale_up.efficiency", ("mi355x",), 0.73, 0.04),
)
NETWORK_PARAMETERS = (
    Parameter("library.scale_out_step", _MEASURED_TRANSPORTS, 12 * _US, 0.15),
    Parameter("library.low_latency_scale_out_step", _MEASURED_TRANSPORTS, 5 * _US, 0.15),
    Parameter("library.scale_out_message", _MEASURED_TRANSPORTS, 1.5 * _US, 0.4),
    Parameter("library.network_ring_step", _MEASURED_TRANSPORTS, 1.5 * _US, 0.7),
    Parameter(_BULK_GAP, _MEASURED_TRANSPORTS, 20 * _US, 0.7),
    Parameter(_EXCHANGE, _MEASURED_TRANSPORTS, 0.95, 0.04),
    # RoCE uses InfiniBand's verbs. The others go through libfabric.
    *_transport_factors("roce", 0.1),
    *_transport_factors("slingshot", 1.0),
    *_transport_factors("efa", 1.0),
    Parameter("library.two_network_efficiency", _NVIDIA, 0.96, 0.06),
    Parameter("library.two_network_efficiency", INSTINCT, 0.96, 0.06),
    # The prior comes from 384 GB/s measured where 640 were expected.
    Parameter("library.ll128_efficiency", BLACKWELL, 0.6, 0.15),
    Parameter("scale_out.efficiency", ("gh200",), 0.94, 0.03),
    # This machine's NICs hang off its CPU.
    Parameter("scale_out.efficiency", ("polaris",), 0.9, 0.3),
    Parameter(_EXCHANGE, ("polaris",), 0.8, 0.4),
)

_OF_HELIOS_ITSELF = ("launch", "ramp", "own_piece_cost", "exchange_efficiency")
# What nobody has measured copies its fitted figures from a similar preset or transport. Each entry gives
# that one, and the figures that are not copied.
COPIED_FIGURES = {
    "vera-rubin-nvl72": ("b200", ()),
    "helios": ("mi355x", ("scale_up.efficiency", *(f"library.{name}" for name in _OF_HELIOS_ITSELF))),
    "uec": ("roce", ()),
}


def publisher_factors(publisher: str) -> list[Parameter]:
    """Return one publisher's own factors on the launch cost and on the network's latency and rates.

    They are fitted and then discarded. This way a preset reflects a typical publisher, rather than the one
    who published the most sweeps.
    """
    return [
        Parameter("harness", (publisher,), 1.0, 0.5, scales=("library.launch",)),
        Parameter("network", (publisher,), 1.0, 0.5, scales=_STEPS),
        Parameter("posting", (publisher,), 1.0, 0.15, scales=(*_MESSAGES, _BULK_GAP)),
        Parameter("hosts", (publisher,), 1.0, 0.05, scales=("library.two_network_efficiency",)),
    ]


# The fit

PresetFigures = dict[str, dict[str, float | str]]
"""For each preset and each transport, its fitted figures as they are written."""

# In each size class, all of one publisher's sweeps of one GPU family together weigh this many times a prior.
_PUBLISHER_WEIGHT = 8.0
_PRESETS_SHOWN = ("a100", "h100", "b200", "mi300x", "mi355x")  # one of each set of figures


def healthy_sweeps() -> list[MeasuredSweep]:
    sick = sick_sweeps()
    return [sweep for sweep in read_sweeps() if sweep.name not in sick]


class PresetFit:
    """Fits to some published sweeps. They are routed once, for all the fits that leave a publisher out."""

    def __init__(self, sweeps: Sequence[MeasuredSweep]) -> None:
        self._sweeps, self._publisher = {sweep.name: sweep for sweep in sweeps}, publishers()
        predictor = Predictor(read_topology)
        self._routed: dict[str, RoutedSetup] = {
            sweep.name: predictor.routed(sweep.setup, sweep.size_bytes) for sweep in sweeps
        }
        self._inside = cache(self._fit_inside)

    def figures(self, without: str | None = None) -> PresetFigures:
        """Return the fitted figures, leaving out the sweeps of the publisher `without`."""
        kept = [sweep for name, sweep in self._sweeps.items() if self._publisher[name] != without]
        fitted: dict[Parameter, float] = {}
        for parameters in (NVIDIA_PARAMETERS, AMD_PARAMETERS):
            own = (s for s in kept if s.setup.domains == 1 and s.setup.system in parameters[0].scope)
            fitted |= self._inside(parameters, tuple(sweep.name for sweep in own))
        fitted |= self._fit(NETWORK_PARAMETERS, [sweep for sweep in kept if sweep.setup.domains > 1], fitted)

        figures: PresetFigures = {}
        for name in (*_FAMILY, *_MEASURED_TRANSPORTS):
            found = _figures_of((name,), fitted)
            figures[name] = {p.key: p.written(found[p.key]) for p in fitted if p.key in found}
        del figures["slingshot"][_EXCHANGE]  # Only Polaris has such sweeps, and it has its own figure.
        for name, (original, not_copied) in COPIED_FIGURES.items():
            figures[name] = {key: value for key, value in figures[original].items() if key not in not_copied}
        return figures

    def _fit_inside(self, parameters: Sequence[Parameter], names: Sequence[str]) -> dict[Parameter, float]:
        return self._fit(parameters, [self._sweeps[name] for name in names], {})

    def _fit(
        self, own: Sequence[Parameter], sweeps: Sequence[MeasuredSweep], known: Mapping[Parameter, float]
    ) -> dict[Parameter, float]:
        """Return the values of some parameters, and of the publishers' factors on them."""
        groups = [(self._publisher[sweep.name], _FAMILY[sweep.setup.system]) for sweep in sweeps]
        counts, keys = Counter(groups), {parameter.key for parameter in own}
        factors = (factor for name in sorted(dict(groups)) for factor in publisher_factors(name))
        parameters = [*own, *(factor for factor in factors if factor.scales[0] in keys)]
        observations = []
        for sweep, group in zip(sweeps, groups, strict=True):
            tags = sweep.setup.system, sweep.setup.transport, group[0]
            measured = self._routed[sweep.name], sweep.size_bytes, sweep.time_s
            weight = _PUBLISHER_WEIGHT / counts[group]
            observations.append(FittedSweep(tags, *measured, weight, _figures_of(tags, known)))
        with progress.watched_by(None):
            return dict(zip(parameters, fit(parameters, observations).tolist(), strict=True))


def _figures_of(tags: Sequence[str], values: Mapping[Parameter, float]) -> dict[str, float]:
    return figures_of(tags, list(values), np.array(list(values.values())))


def fit_presets() -> PresetFigures:
    """Return the fitted figures of every preset and transport, including those that copy another's."""
    return PresetFit(healthy_sweeps()).figures()


def preset_texts(figures: PresetFigures) -> dict[Path, str]:
    """Return the text of each shipped file with these figures in it, in the file's own layout."""
    transports, texts = tomlkit.parse(read_text(TRANSPORTS_FILE)), {}
    for name, own in figures.items():
        if name in TRANSPORTS:
            _set_values({"library": transports[name]}, own)
        else:
            preset = tomlkit.parse(read_text(path := shipped.find("topologies", name)))
            _set_values(preset, own)
            texts[path] = preset.as_string()
    return texts | {TRANSPORTS_FILE: transports.as_string()}


def write_presets(figures: PresetFigures, folder: Path) -> None:
    """Write the shipped presets and transports into `folder` with these figures."""
    for path, text in preset_texts(figures).items():
        write_output(folder / path.name, text)


def _set_values(tables: Mapping[str, Any], values: Mapping[str, float | str]) -> None:
    for key, value in values.items():
        table, _, setting = key.partition(".")
        # A preset that inherits a figure has no entry for it.
        if figure := tables.get(table, {}).get(setting):
            figure["value"] = value


def shipped_figures(name: str) -> Mapping[str, Figure]:
    """Return the figures of a preset or a transport."""
    if name in TRANSPORTS:
        return dict(flatten(transport_tables()[name], "library."))
    return read_topology(name).figures


def fit_answer(figures: PresetFigures) -> Answer:
    present = {name: shipped_figures(name) for name in figures}
    rows = [
        {"preset": name, "setting": key, "shipped": present[name][key].value, "fitted": value}
        for name, own in figures.items()
        for key, value in own.items()
    ]
    differing = sum(row["shipped"] != row["fitted"] for row in rows)
    tables = []
    for names in (_PRESETS_SHOWN, _MEASURED_TRANSPORTS):
        keys = dict.fromkeys(key for name in names for key in figures[name])
        cells = [[key, *(str(figures[name].get(key, "-")) for name in names)] for key in keys]
        tables.append(Table("", ["setting", *names], cells))
    return Answer(
        title="The presets and transports, fitted to the published sweeps",
        finding=[f"{differing} of {len(rows)} figures differ from those that are shipped."],
        data={"figures": rows},
        rows=rows,
        tables=tables,
    )
