"""The shipped study of the width of experts shows what its `finding` says."""

import pytest
from pytest import approx

from rackfabric import InputError, sweep
from rackfabric.base.files import shipped
from rackfabric.base.files.toml import read_toml


@pytest.mark.slow
def test_throughput_steps_down_at_the_racks_edge():
    study = read_toml(shipped.find("scenarios", "expert-width"))
    three, one, forwarded = "Helios, 3 NICs", "Helios, 1 NIC", "1 NIC, per-domain"
    designs = [design for design in study["vary"]["design"] if design["label"] in (three, one, forwarded)]
    study["vary"] |= {"ep": [72, 144], "design": designs}
    rows = sweep(study, workers=1)
    speed = {(row["workload"], row["design"], row["ep"]): row["tokens_per_s"] for row in rows}

    def loss(*case):
        return 1 - speed[*case, 144] / speed[*case, 72]

    for workload in ("training", "decoding"):
        assert speed[workload, one, 72] == approx(speed[workload, three, 72], rel=0.02)
    assert 1 / 4 < loss("decoding", three) < 1 / 3 and 1 / 2 < loss("decoding", one) < 0.6
    assert (loss("training", three), loss("training", one)) == approx((1 / 20, 1 / 6), abs=0.025)
    assert "decoding" not in rows.answer.finding[-1]  # The best case trains, and so do its rivals.
    assert speed["decoding", forwarded, 144] > speed["decoding", three, 144]


def test_a_key_of_models_is_refused_where_the_job_has_only_steps():
    vary = {"dispatcher": ["per-gpu"], "workload": [{"label": "wait", "steps": [{"compute": "1 ms"}]}]}
    with pytest.raises(InputError, match="in some cases no job trains or serves"):
        sweep({"job": [{}], "vary": vary}, workers=1)
