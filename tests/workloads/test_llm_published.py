"""Language models against published measurements, and the findings of the shipped studies.

benchmarks/llm_accuracy.py lists the measurements with their sources.
"""

import runpy
import tomllib
from pathlib import Path
from statistics import fmean

import pytest
from pytest import approx

import rackfabric
from rackfabric.workloads.llm.fitted import UNNAMED, slowness_of

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = runpy.run_path(str(ROOT / "benchmarks" / "llm_accuracy.py"))
HELIOS, MI355X, RUBIN = "Helios", "MI355X", "Vera Rubin NVL72"
# The makers' figures for one GPU: dense BF16 FLOP/s, and bytes/s within a rack or server.
PEAK_FLOPS = {HELIOS: 5.03e15, MI355X: 2.5e15, RUBIN: 4e15}
SCALE_UP_RATE = {HELIOS: 1800e9, MI355X: 7 * 76.5e9, RUBIN: 1800e9}


@pytest.mark.slow
def test_simulated_training_runs_are_within_10_percent_on_average_and_15_at_worst():
    # Most of this test's time goes to the four pipelines of 35 and 64 stages. They have one replica each,
    # so there is no smaller run that is equivalent.
    errors = {run.name: run.predicted_s() / run.measured_s - 1 for run in PUBLISHED["RUNS"]}
    assert len(errors) == 12
    assert all(-0.15 <= error <= 0.15 for error in errors.values()), errors
    assert fmean(map(abs, errors.values())) <= 0.10, errors
    assert -0.05 <= fmean(errors.values()) <= 0.05, errors  # neither fast nor slow throughout


@pytest.mark.parametrize("ranks", [8, 16, 32, 64, 128, 256])
def test_deepep_decode_times_are_within_10_percent(ranks):
    assert PUBLISHED["deepep_us"](ranks) == approx(PUBLISHED["DEEPEP_US"][ranks], rel=0.10)


def study(name, *keys):
    """Return a shipped study's finding, and its rows by their values of `keys`."""
    finding = tomllib.loads((ROOT / "scenarios" / f"{name}.toml").read_text(encoding="utf-8"))["finding"]
    return finding, {tuple(row[key] for key in keys): row for row in rackfabric.sweep(name, workers=1)}


@pytest.mark.slow
def test_llama_trains_at_the_pace_of_each_gpus_arithmetic():
    finding, rows = study("llama-405b-training", "system", "precision")
    speed = {system: rows[system, "bf16"]["tokens_per_s"] for system in PEAK_FLOPS}
    # A token takes 6 FLOPs a weight, at the assumed 58% of the peak. Attention, at 35%, takes 7 products in
    # each of 126 layers, of width 16,384, over the unmasked half of 8,192 tokens.
    flops_at_peak = (6 * 405e9 / 0.58 + 126 * 7 * 2 * 16384 * 4096 / 0.35) * slowness_of(UNNAMED)
    # In each layer, each of 8 tensor-parallel GPUs sends 7/8 of a token's BF16 values 10 times.
    tensor_bytes = 126 * 8 * 7 / 8 * 2 * 16384 * 10
    for system, peak in PEAK_FLOPS.items():
        # The arithmetic is a floor. Hiding none of the transfers, on links that are 75% efficient, would
        # cost more than everything that this sum leaves out.
        arithmetic_s, transfers_s = flops_at_peak / peak, tensor_bytes / (0.75 * SCALE_UP_RATE[system])
        assert arithmetic_s < 1152 / speed[system] < arithmetic_s + transfers_s, system
        step = rows[system, "bf16"]
        assert 0 < step["exposed_communication_s"] < 0.1 * step["step_time_s"], system

    for rival in (RUBIN, MI355X):
        assert speed[HELIOS] / speed[rival] == approx(PEAK_FLOPS[HELIOS] / PEAK_FLOPS[rival], rel=0.15)
    assert f"about {speed[HELIOS] / speed[RUBIN]:.1f} times the tokens a second of Vera Rubin" in finding
    assert f"{speed[HELIOS] / speed[MI355X]:.1f} times those of MI355X" in finding


def assert_expert_traffic_takes_its_bytes_over_the_rate(row, share, bytes_per_s):
    """Bound the network time of a DeepSeek-V3 token, if `share` of a GPU's traffic crosses these links."""
    # In each of 58 layers, each sequence sends 7,168 values to 8 experts. They go out in FP8, with 4 bytes of
    # scale for every 128, and come back in BF16.
    sent_bytes = 58 * row["batch"] * 8 * 7168 * (1 + 4 / 128 + 2)
    least_s = share * sent_bytes / bytes_per_s
    # At worst the busiest GPU gets 10% more than the mean, the links are 80% efficient, and each of the
    # 2 x 58 exchanges has 60 us of launch and latency.
    most_s = least_s * 1.1 / 0.8 + 2 * 58 * 60e-6
    assert least_s < row["network_s"] < most_s


@pytest.mark.slow
def test_deepseek_decodes_slower_where_expert_traffic_crosses_nics():
    finding, rows = study("deepseek-v3-decoding", "system", "batch")
    for batch in (256, 512):
        for system in (HELIOS, RUBIN):
            assert_expert_traffic_takes_its_bytes_over_the_rate(rows[system, batch], 71 / 72, 1800e9)
        # 64 of the 72 GPUs are in other servers, behind one NIC of 400 Gb/s.
        assert_expert_traffic_takes_its_bytes_over_the_rate(rows[MI355X, batch], 64 / 72, 50e9)

    speed = {system: rows[system, 256]["tokens_per_s"] for system in PEAK_FLOPS}
    assert "at a batch of 256, Helios and Vera Rubin decode three to four times as fast as MI355X" in finding
    assert 3 < speed[HELIOS] / speed[MI355X] < 4 and 3 < speed[RUBIN] / speed[MI355X] < 4
    # Compute efficiency is assumed to be 0.58, and may be as low as 0.45.
    assert "the gap between those two is smaller than their assumptions" in finding
    assert 0.45 / 0.58 < speed[HELIOS] / speed[RUBIN] < 0.58 / 0.45


@pytest.mark.slow
def test_experts_that_leave_the_rack_lose_the_time_that_their_bytes_take_through_the_nics():
    finding, rows = study("experts-across-racks", "racks", "scale_out.nics_per_gpu")
    assert (
        "a sixth to a quarter of the throughput with three NICs a GPU, and a third to a half with one"
        in finding
    )
    for racks in (2, 4, 8):
        loss = {}
        for nics in (1, 2, 3):
            spread, packed = rows[racks, nics], rows[1, nics]
            assert_expert_traffic_takes_its_bytes_over_the_rate(spread, 1 - 1 / racks, nics * 100e9)
            # Only the network's part of a token's time changes.
            token_s = packed["time_per_token_s"] - packed["network_s"] + spread["network_s"]
            assert spread["tokens_per_s"] == approx(64 * 256 / token_s)
            loss[nics] = 1 - spread["tokens_per_s"] / packed["tokens_per_s"]
        assert 0.16 <= round(loss[3], 2) <= 0.26
        assert 1 / 3 <= loss[1] <= 0.52
