"""Fit the shipped presets to the published sweeps, and score the fit on publishers that it has not seen."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rackfabric import progress
from rackfabric.calibration.families import COPIED_FIGURES, VENDORS, Vendor, publisher_factors
from rackfabric.calibration.fit import Observation, fit
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.score import band_errors
from rackfabric.calibration.table import Series, publishers, read_series
from rackfabric.files import shipped
from rackfabric.files.text import read_text
from rackfabric.files.write import write_text
from rackfabric.topology.presets import read_topology

Figures = dict[str, dict[str, float | str]]
"""For each preset, its fitted figures as they are written."""

# In each band, all of one publisher's sweeps of one GPU family together weigh this many times a prior.
_PUBLISHER_WEIGHT = 8.0


@dataclass(frozen=True)
class HeldOut:
    """One sweep's error in each band, when predicted by a fit without its publisher."""

    sweep_id: str
    publisher: str
    errors: dict[str, float]


def fit_vendor(vendor: Vendor, without: str | None = None) -> Figures:
    """Fit a vendor's presets to the published sweeps, leaving out those of the publisher `without`."""
    publisher = publishers()
    sweeps = [s for s in _sweeps_of(vendor) if publisher[s.name] != without]
    family = {system: members for members in vendor.families for system in members}
    counts = Counter((publisher[sweep.name], family[sweep.setup.system]) for sweep in sweeps)
    predictor = Predictor(read_topology)
    observations = [
        Observation(
            (sweep.setup.system, publisher[sweep.name]),
            predictor.routed(sweep.setup),
            sweep.size_bytes,
            sweep.time_s,
            _PUBLISHER_WEIGHT / counts[publisher[sweep.name], family[sweep.setup.system]],
        )
        for sweep in sweeps
    ]
    factors = [factor for name in sorted({name for name, _ in counts}) for factor in publisher_factors(name)]
    with progress.watched_by(None):
        values = fit([*vendor.parameters, *factors], observations).tolist()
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
            predicted_s = predictor.times_s(sweep.setup, sweep.size_bytes)
            errors = band_errors(sweep.size_bytes, sweep.time_s, predicted_s)
            held_out.append(HeldOut(sweep.name, name, errors))
    return held_out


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
