from itertools import product

import numpy as np
import pytest

from rackfabric import InputError, Job, NoAnswerError, load_cluster, run, search_layouts, simulate, train
from rackfabric.base.options import checked
from rackfabric.engine.planning.planner import Planner
from rackfabric.workloads.llm.models import read_model
from rackfabric.workloads.options import TrainOptions
from rackfabric.workloads.training.bounds import StepBounds
from rackfabric.workloads.training.candidates import Candidates, Sizes
from rackfabric.workloads.training.workload import Training

H, LAYERS, SEQUENCE, VOCABULARY = 4096, 8, 2048, 32000
GPT = {
    "model_type": "gpt2",
    "n_embd": H,
    "n_layer": LAYERS,
    "n_head": 32,
    "n_positions": SEQUENCE,
    "vocab_size": VOCABULARY,
}
# With compute this fast, a step is its transfers.
NO_COMPUTE = {"gpu.bf16_flops": "1e9 PFLOP/s", "gpu.fp8_flops": "1e9 PFLOP/s", "gpu.hbm_rate": "1e9 TB/s"}
SCALE_UP = 1.8e12


@pytest.fixture(scope="module")
def rack():
    return load_cluster("helios")


@pytest.fixture(scope="module")
def wires():
    return load_cluster("helios", ideal=True, settings=NO_COMPUTE)


def test_ideal_compute_is_the_flops_over_the_peak():
    cluster = load_cluster("helios", ideal=True, settings={"gpu.hbm_rate": "1e9 TB/s"})
    layer, attention = 24 * SEQUENCE * H**2, 2 * SEQUENCE**2 * H  # forward; the mask halves attention
    flops = 3 * (LAYERS * layer + 2 * SEQUENCE * H * VOCABULARY) + 3.5 * LAYERS * attention
    again = {"none": 0, "selective": LAYERS * attention, "full": LAYERS * (layer + attention)}
    for recompute, extra in again.items():
        result = train(cluster, GPT, ranks=1, global_batch=3, recompute=recompute)
        assert result.step_time_s == pytest.approx(3 * (flops + extra) / 5.03e15, rel=1e-6)
        assert result.tokens_per_s == pytest.approx(3 * SEQUENCE / result.step_time_s)
        assert result.mfu == pytest.approx((flops - 0.5 * LAYERS * attention) / (flops + extra), rel=1e-3)


@pytest.mark.parametrize(("zero", "halves"), [(0, 2), (1, 2), (2, 1 + 2), (3, 3 * 2)])
def test_data_parallel_traffic_is_zeros(wires, zero, halves):
    # Halves of an all-reduce of the BF16 parameters, in a step of two micro-batches.
    result = train(wires, GPT, tp=1, ranks=8, global_batch=16, zero=zero)
    expected_s = halves * 7 / 8 * 2 * result.parameters / SCALE_UP
    assert (result.step_time_s, result.exposed_by_parallelism_s["data"]) == pytest.approx(
        [expected_s] * 2, rel=1e-4
    )


@pytest.mark.parametrize(("sequence_parallel", "halves"), [(False, 8 * LAYERS + 6), (True, 10 * LAYERS + 4)])
def test_tensor_parallel_traffic_is_megatrons(wires, sequence_parallel, halves):
    # Four all-reduces a layer, and with sequence parallelism the two saved inputs are gathered again.
    result = train(wires, GPT, tp=4, ranks=4, global_batch=1, sequence_parallel=sequence_parallel)
    expected_s = halves * 3 / 4 * SEQUENCE * H * 2 / SCALE_UP
    assert result.exposed_by_parallelism_s["tensor"] == pytest.approx(expected_s, rel=1e-4)


def test_context_parallel_traffic_is_keys_and_values_three_times(wires):
    result = train(wires, GPT, cp=4, ranks=4, global_batch=1)
    # The gradients, which these ranks also sum, share the same links.
    moved_bytes = 3 * LAYERS * SEQUENCE * 2 * H * 2 + 2 * 2 * result.parameters
    assert result.step_time_s == pytest.approx(3 / 4 * moved_bytes / SCALE_UP, rel=1e-4)


def test_pipeline_traffic_is_the_activations_each_way(wires):
    result = train(wires, GPT | {"tie_word_embeddings": False}, pp=4, ranks=4, global_batch=1)
    assert result.step_time_s == pytest.approx(2 * 3 * SEQUENCE * H * 2 / SCALE_UP, rel=1e-3)


def test_expert_traffic_is_dispatch_and_combine_in_both_passes(wires):
    result = train(wires, "mixtral-8x7b", ep=8, ranks=8, seq_len=2**16, recompute="none")
    even_s = 4 * 32 * 2**16 * 2 * 7 / 8 * 4096 * 2 / SCALE_UP
    gradients_s = 2 * 7 / 8 * 2 * (result.parameters - 32 * 8 * 3 * 4096 * 14336) / SCALE_UP
    assert even_s < result.step_time_s - gradients_s < 1.005 * even_s  # chance loads one GPU more


def test_state_takes_sixteen_bytes_a_parameter_and_zero_shards_it(rack):
    def state(zero):
        memory = train(rack, GPT, ranks=8, tp=1, zero=zero).memory_by_use_bytes
        return [memory[use] / read_model(GPT).parameters for use in ("weights", "gradients", "optimizer")]

    assert state(0) == [2, 2, 12]
    assert state(1) == [2, 2, 12 / 8]
    assert state(3) == pytest.approx([2 / 8 + 2 * 2 / LAYERS] * 2 + [12 / 8])  # and two layers whole


def test_activations_are_those_of_korthikanti_et_al():
    server, values = load_cluster("a100"), SEQUENCE * H
    scores = 5 * 32 * SEQUENCE / H

    def first_stage(**options):
        result = train(server, GPT | {"vocab_size": 8}, tp=2, pp=4, global_batch=16, interleave=1, **options)
        return result.memory_by_use_bytes["activations"] / values

    # The first of four stages holds four micro-batches of a quarter of the layers.
    assert first_stage(sequence_parallel=False) == pytest.approx(LAYERS * (10 + (24 + scores) / 2))
    assert first_stage() == pytest.approx(LAYERS * (34 + scores) / 2)
    assert first_stage(recompute="selective") == pytest.approx((LAYERS * 34 + scores) / 2)
    assert first_stage(recompute="full") == pytest.approx((LAYERS * 2 + 34 + scores) / 2)


def test_a_layout_that_does_not_fit_is_timed_with_a_warning(rack):
    result = train(rack, "llama-3.1-405b", tp=1)
    assert not result.fits and result.step_time_s > 0
    assert "does not fit" in result.warnings[0]


def test_compute_units_cost_compute_and_dma_engines_do_not(rack):
    dma = load_cluster("helios", settings={"gpu.data_mover": "dma"})
    by_dma, by_units = (train(cluster, "llama-3.1-70b", tp=8) for cluster in (dma, rack))
    assert by_dma.interference_s == 0 < by_units.interference_s
    assert by_units.compute_s == pytest.approx(by_dma.compute_s) and by_units.step_time_s > by_dma.step_time_s


def test_oversubscription_and_faults_show_in_the_step():
    def step_s(ratio="1:1", **damage):
        settings = {"scale_out.design": "fat-tree", "scale_out.oversubscription": ratio}
        cluster = load_cluster("helios", 4, settings=settings, **damage)
        return train(cluster, "llama-3.1-70b", tp=8, seq_len=512).step_time_s

    healthy_s = step_s()
    assert step_s("16:1") > 1.05 * healthy_s
    assert step_s(fail=["rack0/switch-tray1"]) > healthy_s
    with pytest.raises(NoAnswerError, match="dead"):
        step_s(fail=["rack0/gpu3"])


def test_a_stage_computes_at_the_pace_of_its_slowest_gpu(rack):
    slowed = train(load_cluster("helios", degrade={"rack0/gpu3": 0.5}), GPT)
    assert slowed.compute_s == pytest.approx(2 * train(rack, GPT).compute_s)


def random_steps(count):
    rng, cluster = np.random.default_rng(5), load_cluster("h100", 3, settings={"gpu.hbm_capacity": "2 TB"})
    for _ in range(count):
        model, ep = [("llama-3.1-70b", 1), ("mixtral-8x7b", 2)][rng.integers(2)]
        tp, pp, cp = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 2])
        batch = 24 // (tp * pp * cp) * rng.integers(1, 10)
        interleave, zero = rng.integers(1, 4) if pp > 1 else 1, rng.integers(4)
        options = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "global_batch": batch, "interleave": interleave}
        yield cluster, model, options | {"recompute": rng.choice(["none", "full"]), "zero": zero}


@pytest.mark.slow
def test_parts_add_up_and_bounds_lie_below_for_random_layouts():
    for cluster, model, options in random_steps(10):
        result, training = train(cluster, model, **options), Training(model, **options)
        parts_s = [result.compute_s, result.interference_s, result.bubble_s, result.exposed_communication_s]
        assert min(parts_s) >= 0
        assert sum(parts_s) == pytest.approx(simulate(cluster, [Job(workload=training)]).jobs[0].time_s)
        step = training.on(cluster, cluster.spread_ranks())
        candidates = Candidates(cluster, step.shape, checked(TrainOptions, options), step.gpus, 24)
        bounds = StepBounds(Planner(cluster), candidates, lambda *_, gpus=step.gpus: gpus)
        layout = step.layout
        sizes = Sizes(*np.array([[layout.pp], [layout.gpus], [layout.global_batch]]))
        [group] = (one for one in candidates.groups() if (one.micro_batch, one.expert_tp) == (1, 0))
        bounds_s = [*bounds.of_kernels_s(group, sizes), *bounds.of_model_s(group, sizes)]
        bounds_s += [bounds.of_chunks_s(layout), bounds.of_schedule_s(layout)]
        assert min(bounds_s) > 0 and max(bounds_s) <= result.step_time_s * (1 + 1e-9), layout


def test_a_long_step_is_extrapolated_to_what_the_whole_takes(rack):
    options = {"tp": 4, "pp": 3, "interleave": 2, "global_batch": 6 * 100}
    quick, whole = (train(rack, GPT, **options, extrapolate=allowed) for allowed in (True, False))
    assert (quick.extrapolated, whole.extrapolated) == (True, False)
    assert quick.step_time_s == pytest.approx(whole.step_time_s, rel=0.005)


@pytest.mark.slow
def test_the_search_finds_what_trying_everything_finds():
    cluster, held = load_cluster("h100", 2), {"cp": 1, "micro_batch": 1, "recompute": "full", "zero": 1}
    model, tried = GPT | {"n_layer": 4, "n_embd": 16384}, {}
    for tp, pp, interleave, ranks in product((1, 2, 4, 8), (1, 2, 3, 4), (1, 2, 3), (12, 16)):
        try:
            result = train(
                cluster, model, tp=tp, pp=pp, interleave=interleave, ranks=ranks, global_batch=16, **held
            )
        except InputError:
            continue
        if result.fits:
            tried[tp, pp] = min(tried.get((tp, pp), np.inf), result.step_time_s)
    found = search_layouts(cluster, model, top=4, **held)
    assert found.certain == 4
    assert [result.step_time_s for result in found.layouts] == pytest.approx(sorted(tried.values())[:4])


def test_the_search_counts_the_gpus_that_experts_leave_idle(rack):
    [best] = search_layouts(rack, "deepseek-v3", tp=1, pp=1, cp=1, ep=64, global_batch=64 * 9, top=1).layouts
    assert (best.gpus, best.idle_gpus) == (64, 8)
    assert best.mfu_with_idle == pytest.approx(best.mfu * 64 / 72)
    assert train(rack, "deepseek-v3", ranks=64, **best.options) == best


def test_a_search_with_every_option_held_considers_and_simulates_one_layout(rack):
    held = {"tp": 2, "pp": 2, "cp": 1, "micro_batch": 1, "interleave": 1, "recompute": "none", "zero": 1}
    found = search_layouts(rack, GPT, ranks=4, **held)
    assert (len(found.layouts), found.considered, found.simulated, found.certain) == (1, 1, 1, 1)


@pytest.mark.slow
def test_a_search_tries_as_many_chunks_on_a_deep_pipeline_as_train_takes(rack):
    # The bubble shrinks with each chunk, until every chunk is one of a stage's 48 / 16 layers.
    held = {"tp": 1, "pp": 16, "cp": 1, "micro_batch": 1, "global_batch": 16, "ranks": 16}
    model = GPT | {"n_layer": 48}
    [best] = search_layouts(rack, model, top=1, **held).layouts
    assert best.interleave == train(rack, model, all_plots=False, **held).interleave == 3


def test_a_search_with_nothing_that_fits_has_no_answer():
    with pytest.raises(NoAnswerError, match="no layout"):
        search_layouts(load_cluster("h100"), "llama-3.1-405b")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama-3.1-70b", {"tp": 3}, "64 attention heads"),
        ("llama-3.1-70b", {"tp": 16}, "does not divide 72 GPUs.*--ranks 64"),
        ("llama-3.1-70b", {"ep": 2}, "no experts"),
        ("deepseek-v3", {"ep": 72}, "256 experts"),
        ("deepseek-v3", {"ep": 16}, "stage's 72 GPUs.*--ranks 64"),
        ("llama-3.1-70b", {"tp": 8, "global_batch": 100}, "99 or 108"),
        ("llama-3.1-70b", {"pp": 9, "interleave": 10}, "80 layers"),
        ("llama-3.1-70b", {"tp": 8, "interleave": 2}, "pp is 1"),
        ("llama-3.1-70b", {"cp": 3}, "sequence length"),
        ("llama-3.1-70b", {"tp": 0}, "tp is 0"),
        ("llama-3.1-70b", {"zero": 4}, "0 to 3"),
        ("llama-3.1-70b", {"recompute": "some"}, "unknown recompute"),
        ("llama-3.1-70b", {"precision": "int3"}, "unknown precision"),
    ],
)
def test_a_layout_that_does_not_divide_gets_one_message(rack, model, options, message):
    with pytest.raises(InputError, match=message):
        train(rack, model, **options)


def test_a_precision_that_the_gpu_lacks_is_refused():
    with pytest.raises(InputError, match=r"no gpu\.fp8_flops"):
        train(load_cluster("a100"), GPT, precision="fp8")


@pytest.mark.slow
def test_a_scenario_job_gives_the_commands_figures_and_feels_its_neighbour(rack):
    options = {"tp": 8, "pp": 3, "seq_len": 1024}
    job = {"name": "llm", "train": {"model": "llama-3.1-70b", **options}}
    expected = train(rack, "llama-3.1-70b", **options)
    [twice] = run({"job": [job | {"repeat": 2}]}).jobs
    assert (twice.time_s / 2, twice.figures["step_time_s"]) == pytest.approx([expected.step_time_s] * 2)
    noise = {"steps": [{"collective": "all-to-all", "size": "2 TB"}]}
    shared = run({"job": [job, noise], "cluster": {"sharing": "paced"}}).jobs[0]
    assert shared.slowdown > 1.05
    assert shared.figures["tokens_per_s"] == pytest.approx(expected.tokens_per_s / shared.slowdown)


def test_a_tensor_parallel_group_across_racks_is_warned_of():
    cluster = load_cluster("helios", 2)
    assert "spans racks" in train(cluster, GPT, tp=16).warnings[0]  # 72 is four and a half groups
    assert not train(cluster, GPT, tp=16, ranks=128).warnings
