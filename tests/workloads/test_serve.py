import pytest

from rackfabric import InputError, NoAnswerError, Serving, load_cluster, run, serve
from rackfabric.base.errors import InputNote

LLAMA, LLAMA_PARAMETERS = "llama-3.1-70b", 70_553_706_496
LLAMA_TOKEN_BYTES = 80 * 2 * 8 * 128 * 2  # layers x keys and values x heads x width x BF16


@pytest.fixture(scope="module")
def ideal():
    return load_cluster("helios", ideal=True)


def test_one_sequence_waits_for_the_weights_and_its_cache_to_be_read(ideal):
    result = serve(ideal, LLAMA, batch=1, context=8192)
    read_bytes = (
        2 * (LLAMA_PARAMETERS - 128256 * 8192) + 8192 * LLAMA_TOKEN_BYTES
    )  # one table is only looked up
    assert result.time_per_token_s == pytest.approx(read_bytes / 23.3e12, rel=1e-3)
    assert (result.limited_by, result.network_s, result.replicas) == ("hbm", 0, 72)
    assert result.tokens_per_s_per_gpu == pytest.approx(1 / result.time_per_token_s)


def test_prefill_is_the_prompts_flops_over_the_peak():
    cluster = load_cluster("helios", ideal=True, settings={"gpu.hbm_rate": "1e9 TB/s"})
    flops = 8192 * 2 * (LLAMA_PARAMETERS - 2 * 128256 * 8192) + 80 * 2 * 8192**2 * 8192
    assert serve(cluster, LLAMA, context=8192).time_to_first_token_s == pytest.approx(
        flops / 5.03e15, rel=1e-4
    )


def test_the_cache_is_counted_against_hbm(ideal):
    result = serve(ideal, LLAMA, tp=1, batch=500, context=4096)
    assert result.kv_cache_bytes_per_gpu == 500 * 4096 * LLAMA_TOKEN_BYTES
    assert result.max_batch == (432e9 - 2 * LLAMA_PARAMETERS) // (4096 * LLAMA_TOKEN_BYTES) == 216
    assert not result.fits and "A batch of 216 fits" in result.warnings[0]
    assert [point.batch for point in result.curve if point.fits] == [1, 2, 4, 8, 16, 32, 64, 128, 216]


def test_tensor_parallelism_splits_a_cache_only_as_far_as_its_heads(ideal):
    def token_bytes(model, tp, **options):
        return serve(ideal, model, tp=tp, batch=1, context=1, **options).kv_cache_bytes_per_gpu

    assert token_bytes(LLAMA, 8) == token_bytes(LLAMA, 16) == LLAMA_TOKEN_BYTES / 8
    assert token_bytes(LLAMA, 8, cache_precision="fp8") == LLAMA_TOKEN_BYTES / 16
    assert token_bytes("deepseek-v3", 1) == token_bytes("deepseek-v3", 8) == 61 * (512 + 64) * 2


def test_tensor_parallelism_sums_twice_a_layer(ideal):
    result = serve(ideal, LLAMA, tp=8, batch=32)
    assert result.network_s == pytest.approx(161 * 2 * 7 / 8 * 32 * 8192 * 2 / 1.8e12)


def test_the_cache_crosses_the_nics_between_racks():
    result = serve(load_cluster("helios", 2, ideal=True), LLAMA, tp=8, context=32768, prefill_racks=1)
    assert result.kv_transfer_bytes == 32768 * LLAMA_TOKEN_BYTES
    assert result.kv_transfer_s == pytest.approx(result.kv_transfer_bytes / (8 * 300e9))
    assert result.time_to_first_token_s == pytest.approx(result.prefill_s + result.kv_transfer_s)
    assert (result.prefill_gpus, result.decode_gpus) == (72, 72)


def test_the_limit_moves_from_hbm_to_compute_with_the_batch_and_to_the_network_across_servers(ideal):
    curve = serve(ideal, LLAMA, context=128).curve
    assert (curve[0].limited_by, curve[-1].limited_by) == ("hbm", "compute")
    assert sorted(curve, key=lambda point: point.time_per_token_s) == list(curve)
    assert serve(load_cluster("mi355x", 8), "deepseek-v3", ep=64, batch=128).limited_by == "network"


def test_overlap_hides_transfers_fully_only_with_dma_engines():
    def decoding(mover, overlap):
        cluster = load_cluster("helios", settings={"gpu.data_mover": mover})
        return serve(cluster, "deepseek-v3", batch=1024, overlap=overlap)

    plain, by_dma, by_units = decoding("dma", False), decoding("dma", True), decoding("compute-units", True)
    assert by_dma.network_s == 0 < by_units.network_s < plain.network_s
    assert by_dma.hbm_s + by_dma.compute_s > plain.hbm_s + plain.compute_s  # the weights are read twice


def test_groups_stay_inside_racks_and_the_rest_is_idle():
    one, two = (serve(load_cluster("helios", racks), "deepseek-v3", ep=64) for racks in (1, 2))
    assert (two.idle_gpus, two.time_per_token_s) == (16, pytest.approx(one.time_per_token_s))
    wide = serve(load_cluster("helios", 2), "deepseek-v3", ep=128)
    assert wide.idle_gpus == 16 and wide.network_s > one.network_s


def test_experts_that_do_not_divide_are_padded_with_copies(ideal):
    padded, even = (serve(ideal, "deepseek-v3", ep=ep) for ep in (72, 64))
    assert padded.weight_bytes_per_gpu == even.weight_bytes_per_gpu  # four experts a layer either way
    assert "32 spare places" in padded.warnings[0] and not even.warnings


@pytest.mark.parametrize("load", [{}, {"concurrency": 2, "requests": 4, "output_tokens": 2}])
def test_a_prefill_pool_that_cannot_hold_the_weights_does_not_fit(load):
    cluster = load_cluster("h100", 2, ideal=True)
    for prefill_tp, fits in ((1, False), (2, True)):  # 141 GB of weights, on GPUs of 80 GB
        result = serve(cluster, LLAMA, tp=8, prefill_racks=1, prefill_tp=prefill_tp, all_plots=False, **load)
        assert result.fits == fits
        assert sum("prefill pool" in warning for warning in result.warnings) == (not fits)


def test_a_job_with_a_load_is_told_that_tokens_is_not_the_length_of_its_answers():
    with pytest.warns(InputNote, match="output_tokens"):
        Serving(LLAMA, concurrency=8, tokens=100)


def test_defaults_fit_where_anything_does():
    for model, cluster in [("llama-3.1-405b", load_cluster()), ("deepseek-v3", load_cluster("h100", 4))]:
        assert serve(cluster, model).fits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4, "ep": 32}, "128 GPUs, and only 72"),
        ({"ep": 300}, "more than the 256 experts"),
        ({"prefill_racks": 1}, "leaves none"),
        ({"batch": 0}, "batch is 0"),
        ({"cache_precision": "fp64"}, "unknown cache precision"),
    ],
)
def test_bad_options_are_refused(ideal, options, message):
    with pytest.raises(InputError, match=message):
        serve(ideal, "deepseek-v3", **options)


def test_a_scenario_job_gives_the_commands_figures():
    expected = serve(load_cluster("helios", 2), "deepseek-v3", prefill_racks=1)
    job = {"serve": {"model": "deepseek-v3", "prefill_racks": 1, "tokens": 5}, "start": "1 s", "repeat": 2}
    [found] = run({"job": [job], "cluster": {"racks": 2}}).jobs
    assert found.figures["tokens_per_s"] == pytest.approx(expected.tokens_per_s)
    assert found.time_s / 2 == pytest.approx(expected.time_to_first_token_s + 5 * expected.time_per_token_s)


@pytest.mark.parametrize(
    ("model", "tp", "batch"),
    [
        ("deepseek-v3", 1, 43),  # (432 - 29.2) GB / 9.21 GB, and TP would only copy a latent cache
        ("llama-3.1-405b", 8, 39),  # (432 - 101.5) GB / 8.46 GB, and there are 8 key/value heads
    ],
)
def test_a_long_context_lowers_the_default_batch_rather_than_copy_the_cache(ideal, model, tp, batch):
    result = serve(ideal, model, context=131072)
    assert (result.tp, result.batch, result.fits) == (tp, batch, True)


def test_a_dead_gpu_stops_serving_only_if_it_is_in_use():
    whole = serve(load_cluster("helios", 2), "deepseek-v3", ep=64, prefill_racks=1)
    spare = serve(load_cluster("helios", 2, fail=["rack0/gpu70"]), "deepseek-v3", ep=64, prefill_racks=1)
    assert spare.idle_gpus == 16
    assert spare.tokens_per_s == pytest.approx(whole.tokens_per_s)
    assert spare.kv_transfer_s == pytest.approx(whole.kv_transfer_s, rel=0.02)  # one relay fewer of 72
    with pytest.raises(NoAnswerError, match="rack0/gpu5 is dead"):
        serve(load_cluster(fail=["rack0/gpu5"]), "deepseek-v3", ep=64)


def test_a_slow_gpu_costs_only_its_own_replicas_throughput():
    whole, slow = (serve(load_cluster(degrade=parts), LLAMA, tp=1) for parts in ({}, {"rack0/gpu3": 0.5}))
    assert slow.tokens_per_s == pytest.approx(whole.tokens_per_s * 71.5 / 72)
    assert slow.time_per_token_s == pytest.approx(2 * whole.time_per_token_s)


def test_what_has_no_effect_is_warned_of(ideal):
    def served(method):
        config = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64, "vocab_size": 100}
        return serve(ideal, config | {"quantization_config": {"quant_method": method}})

    assert "not modelled" in served("aqlm").warnings[0]
    assert (served("fbgemm_fp8").precision, served("fbgemm_fp8").warnings) == ("fp8", ())
    assert "changes nothing" in serve(ideal, LLAMA, tp=1, overlap=True).warnings[0]
