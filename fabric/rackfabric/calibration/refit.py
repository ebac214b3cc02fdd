"""Fit the shipped presets to the published sweeps, and score the fit on publishers that it has not seen."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from rackfabric.base import progress
from rackfabric.base.arrays import Floats
from rackfabric.base.files import shipped
from rackfabric.base.files.text import read_text
from rackfabric.base.files.write import write_text
from rackfabric.calibration.families import COPIED_FIGURES, VENDORS, Vendor, publisher_factors
from rackfabric.calibration.fit import Observation, fit
from rackfabric.calibration.predict import Predictor, RoutedSetup
from rackfabric.calibration.score import band_errors
from rackfabric.calibration.table import Series, publishers, read_series
from rackfabric.topology.presets import read_topology

Figures = dict[str, dict[str, float | str]]
"""For each preset, its fitted figures as they are written."""

# In each band, all of one publisher's sweeps of one GPU family together weigh this many times a prior.
_PUBLISHER_WEIGHT = 8.0
_HELD = 0.003  # the spread of a figure that is known already


@dataclass(frozen=True, eq=False)
class HeldOut:
    """One sweep, as predicted by a fit without its publisher."""

    sweep: Series
    publisher: str
    predicted_s: Floats

    @property
    def sweep_id(self) -> str:
        return self.sweep.name

    @property
    def errors(self) -> dict[str, float]:
        return band_errors(self.sweep.size_bytes, self.sweep.time_s, self.predicted_s)


def fit_vendor(vendor: Vendor, without: str | None = None) -> Figures:
    """Fit a vendor's presets to the published sweeps, leaving out those of the publisher `without`."""
    publisher = publishers()
    sweeps, routed = [s for s in _sweeps_of(vendor) if publisher[s.name] != without], _routed_sweeps(vendor)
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
    parameters = [*vendor.parameters, *factors]
    with progress.watched_by(None):
        # A domain's own figures come from one domain, so that no network's faults can bend them.
        inside = [p for p in parameters if not p.is_of_network]
        known = dict(
            zip(
                inside,
                fit(inside, [o for o in observations if o.routed.cluster.racks == 1]).tolist(),
                strict=True,
            )
        )
        held = [
            replace(p, prior=known[p], spread=_HELD) if p in known and not p.scales else p for p in parameters
        ]
        values = fit(held, observations).tolist()
    return {
        system: {
            p.key: p.written(v) for p, v in zip(vendor.parameters, values, strict=False) if system in p.scope
        }
        for system in vendor.systems
    }


def fit_presets() -> Figures:
    """Return the fitted figures of every preset, those that borrow them included."""
    figures: Figures = {}
    for done, vendor in enumerate(VENDORS):
        progress.report("fits", done, len(VENDORS))
        figures |= fit_vendor(vendor)
    for borrower, (lender, own) in COPIED_FIGURES.items():
        figures[borrower] = {key: value for key, value in figures[lender].items() if key not in own}
    return figures


def hold_out(vendors: Iterable[Vendor] = VENDORS) -> list[HeldOut]:
    """Predict each publisher's sweeps, with the ordinary engine, from a fit that left that publisher out."""
    publisher = publishers()
    folds = [(v, name) for v in vendors for name in sorted({publisher[s.name] for s in _sweeps_of(v)})]
    held_out = []
    for done, (vendor, name) in enumerate(folds):
        progress.report("fits", done, len(folds))
        fitted = {s: read_topology(s).overridden(figures) for s, figures in fit_vendor(vendor, name).items()}
        predictor = Predictor(fitted.__getitem__)
        for sweep in (s for s in _sweeps_of(vendor) if publisher[s.name] == name):
            held_out.append(HeldOut(sweep, name, predictor.times_s(sweep.setup, sweep.size_bytes)))
    return held_out


@lru_cache(maxsize=1)
def _routed_sweeps(vendor: Vendor) -> dict[str, RoutedSetup]:
    """Every fit that leaves out a publisher uses the same routes."""
    predictor = Predictor(read_topology)
    return {sweep.name: predictor.routed(sweep.setup, sweep.size_bytes) for sweep in _sweeps_of(vendor)}


def _sweeps_of(vendor: Vendor) -> list[Series]:
    return [sweep for sweep in read_series() if sweep.setup.system in vendor.systems]


def write_presets(figures: Figures, folder: Path) -> None:
    """Write the shipped presets into `folder` with these figures, keeping their comments."""
    for name, own in figures.items():
        text = read_text(shipped.find("topologies", name))
        write_text(folder / f"{name}.toml", _with_values(text, own))


def _with_values(text: str, figures: Mapping[str, float | str]) -> str:
    """Change the value on each figure's line. A preset that inherits a figure has no line for it."""
    lines, table = text.split("\n"), ""
    for number, line in enumerate(lines):
        if header := re.match(r"\[(\w+)\]", line):
            table = header[1]
        figure = re.match(r"(\w+)( = \{ value = )[^,]+(,.*)", line)
        if figure and (value := figures.get(f"{table}.{figure[1]}")) is not None:
            written = f'"{value}"' if isinstance(value, str) else repr(value)
            lines[number] = figure[1] + figure[2] + written + figure[3]
    return "\n".join(lines)
