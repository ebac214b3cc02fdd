from dataclasses import replace

import numpy as np
import pytest

from rackfabric.base.files import shipped
from rackfabric.base.units import parse_time
from rackfabric.calibration import refit
from rackfabric.calibration.fit import figures_of
from rackfabric.calibration.held_out import hold_out
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.sweeps import Setup
from rackfabric.calibration.table import publishers, sick_sweeps
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.topology.presets import read_topology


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
    parameters = [*refit.AMD_PARAMETERS, *refit.publisher_factors("them")]
    values = np.array([3.0 if parameter.scales else 2.0 for parameter in parameters])
    theirs, others = (figures_of(("mi300x", who), parameters, values) for who in ("them", "us"))
    assert (theirs["library.launch"], theirs["library.ramp"], others["library.launch"]) == (6, 2, 2)


@pytest.mark.slow
def test_the_fit_gives_the_shipped_figures_inside_amds_servers():
    def number(value):
        return parse_time(value) if isinstance(value, str) else value

    sweeps = [s for s in refit.healthy_sweeps() if s.setup.system in refit.INSTINCT and s.setup.domains == 1]
    fitted = refit.PresetFit(sweeps).figures()
    for parameter in refit.AMD_PARAMETERS:
        for name in parameter.scope:
            present = read_topology(name).figures[parameter.key].value
            assert number(fitted[name][parameter.key]) == pytest.approx(number(present), rel=0.02)


@pytest.mark.slow
def test_a_held_out_publisher_is_no_part_of_its_own_fit():
    sweeps = [s for s in refit.healthy_sweeps() if s.setup.system == "mi300x"]
    of_amd = [publishers()[sweep.name].startswith("AMD") for sweep in sweeps]
    slowed = [replace(s, time_s=s.time_s * 2) if own else s for s, own in zip(sweeps, of_amd, strict=True)]
    for before, after in zip(hold_out(sweeps), hold_out(slowed), strict=True):
        assert (before.predicted_s == after.predicted_s).all() == before.publisher.startswith("AMD")


def test_each_sick_sweep_has_its_evidence_and_is_left_out():
    sick, names = sick_sweeps(), {sweep.name for sweep in refit.healthy_sweeps()}
    assert 0 < len(sick) <= 5 and names == publishers().keys() - sick.keys()


def test_writing_changes_the_value_and_nothing_else(tmp_path):
    refit.write_presets({"h100": {"scale_up.efficiency": 0.5, "library.launch": "99 us"}}, tmp_path)
    old, new = (
        path.read_text().splitlines() for path in (shipped.find("topologies", "h100"), tmp_path / "h100.toml")
    )
    assert [b.split(",")[0] for a, b in zip(old, new, strict=True) if a != b] == [
        "efficiency = { value = 0.5",
        'launch = { value = "99 us"',
    ]
