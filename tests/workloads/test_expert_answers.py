"""What the answers on expert traffic say and draw."""

import pytest

from rackfabric import bench, load_cluster, serve, sweep, train
from rackfabric.view.chart import Area


@pytest.mark.parametrize("question", [train, serve])
def test_a_skew_that_no_router_can_reach_is_not_silently_lowered(question):
    # If all tokens pick the same 2 of 8 experts, the deviation is sqrt(3) times the mean.
    cluster = load_cluster("h100", 1, ideal=True)
    within, beyond = (
        " ".join(question(cluster, "mixtral-8x7b", tp=1, ep=8, expert_skew=skew).warnings)
        for skew in (1.7, 5)
    )
    assert "skew" not in within and "An expert skew of 5 is timed as 1.73" in beyond


def test_a_dispatchs_charts_state_their_point_and_hold_the_whole_band():
    shape = {"tokens": [1, 4096], "hidden": 7168, "top_k": 8, "experts": 256}
    ideal = bench(
        load_cluster("h100", 2, ideal=True), "moe-dispatch", dispatcher="per-expert", **shape
    ).answer
    assert "4.698 ms at 4,096 tokens" in ideal.chart("latency").title  # 4 copies on a 50 GB/s NIC
    assert "wires reaches 50 GB/s" in ideal.chart("bandwidth").title
    [panel] = bench(load_cluster("h100", 2), "moe-dispatch", **shape).answer.chart("latency").panels
    assert [mark.sets_limits for mark in panel.marks if isinstance(mark, Area)] == [True]


def test_a_sweep_varies_the_tokens_of_a_dispatch_step():
    step = {"pattern": "moe-dispatch", "hidden": 7168, "experts": 256, "top_k": 8, "tokens": 1}
    study = {"job": [{"steps": [step]}], "vary": {"tokens": [64, 128]}}
    few, many = sweep(study, cluster={"ideal": True}, workers=1)
    assert many["time_s"] == pytest.approx(2 * few["time_s"])
