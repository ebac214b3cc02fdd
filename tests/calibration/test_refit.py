import numpy as np
import pytest

from rackfabric.base.files import shipped
from rackfabric.base.units import parse_time
from rackfabric.calibration import refit
from rackfabric.calibration.fit import figures_of
from rackfabric.calibration.held_out import hold_out
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.refit import VENDORS, publisher_factors
from rackfabric.calibration.sweeps import Setup
from rackfabric.calibration.table import publishers
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.topology.presets import read_topology

AMD = VENDORS[1]


@pytest.mark.parametrize(
    ("system", "domains", "ranks"), [("h100", 3, 24), ("mi355x", 1, 6), ("helios", 2, 10)]
)
def test_the_fit_prices_a_set_up_just_as_the_engine_does(system, domains, ranks):
    sizes = np.logspace(0, 10, 11)
    changed = Predictor(
        read_topology, sharing="paced", settings={"library.ramp": "3 us", "scale_up.efficiency": 0.5}
    )
    predictor = Predictor(read_topology)
    for collective in COLLECTIVES:
        setup = Setup(system, domains, ranks, collective)
        times_s = predictor.routed(setup, sizes).times_s({"library.ramp": 3e-6, "scale_up.efficiency": 0.5})
        assert times_s == pytest.approx(changed.times_s(setup, sizes))


def test_a_publishers_factors_scale_the_presets_figures():
    for vendor in VENDORS:
        parameters = [*vendor.parameters, *publisher_factors("them")]
        values = np.array([3.0 if parameter.scales else 2.0 for parameter in parameters])
        theirs, others = (figures_of((vendor.systems[0], who), parameters, values) for who in ("them", "us"))
        assert (theirs["library.launch"], theirs["library.ramp"], others["library.launch"]) == (6, 2, 2)


@pytest.mark.slow
def test_the_fit_gives_the_shipped_amd_figures():
    def number(value):
        return parse_time(value) if isinstance(value, str) else value

    for name, figures in refit.fit_vendor(AMD).items():
        present = read_topology(name).figures
        for key, value in figures.items():
            assert number(value) == pytest.approx(number(present[key].value), rel=0.02), key


@pytest.mark.slow
def test_a_held_out_publisher_is_no_part_of_its_own_fit(monkeypatch):
    seen = []

    def spy(parameters, observations):
        seen.append({sweep.tags[1] for sweep in observations})
        return np.array([parameter.prior for parameter in parameters])

    monkeypatch.setattr(refit, "fit", spy)
    held_out = hold_out([AMD])
    left_out = list(dict.fromkeys(sweep.publisher for sweep in held_out))
    # Each fit has two stages: one domain, and then all sweeps.
    assert seen[1::2] == [set(left_out) - {name} for name in left_out]
    assert all(first <= second for first, second in zip(seen[::2], seen[1::2], strict=True))
    assert sorted(s.sweep.name for s in held_out) == sorted(
        name for name in publishers() if name.startswith("mi3")
    )


def test_writing_changes_the_value_and_nothing_else(tmp_path):
    refit.write_presets({"h100": {"scale_up.efficiency": 0.5, "library.launch": "99 us"}}, tmp_path)
    old, new = (
        path.read_text().splitlines() for path in (shipped.find("topologies", "h100"), tmp_path / "h100.toml")
    )
    assert [b.split(",")[0] for a, b in zip(old, new, strict=True) if a != b] == [
        "efficiency = { value = 0.5",
        'launch = { value = "99 us"',
    ]
