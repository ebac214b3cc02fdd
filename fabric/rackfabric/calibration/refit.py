"""`fit`: fit the shipped presets to the published sweeps."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import tomlkit

from rackfabric.base import progress
from rackfabric.base.files import shipped
from rackfabric.base.files.text import read_text
from rackfabric.base.files.write import write_text
from rackfabric.calibration.families import COPIED_FIGURES, VENDORS, Vendor, publisher_factors
from rackfabric.calibration.fit import Observation, Parameter, fit
from rackfabric.calibration.predict import Predictor, RoutedSetup
from rackfabric.calibration.sweeps import MeasuredSweep
from rackfabric.calibration.table import publishers, read_sweeps
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table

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
