"""Predict the published training runs and DeepEP's transfers, and print the tables of README.md.

python benchmarks/llm_accuracy.py          # the tables
python benchmarks/llm_accuracy.py --fit    # the A100's gpu.matmul_efficiency again; llm_fit.py has the H100's
"""

import argparse
from dataclasses import dataclass, field
from statistics import fmean

import rackfabric
from rackfabric.collectives.names import EXPERT_EXCHANGES
from rackfabric.workloads.llm.models import read_model


@dataclass(frozen=True)
class Run:
    name: str
    topology: str
    gpus: int
    model: str | dict
    options: dict
    measured_s: float
    fitted: bool = False
    settings: dict = field(default_factory=dict)

    def predicted_s(self, changes=None):
        cluster = rackfabric.load_cluster(
            self.topology, self.gpus // 8, settings=self.settings | (changes or {})
        )
        return rackfabric.train(cluster, self.model, all_plots=False, **self.options).step_time_s


def gpt(layers, hidden, heads, sequence, vocabulary):
    shape = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_positions": sequence}
    return {"model_type": "gpt2", "vocab_size": vocabulary, **shape}


def a100_runs():
    """Table 5 of Korthikanti et al., arXiv 2205.05198, as recorded in Calculon's validation files."""
    rows = [
        ("22B", 48, 6144, 64, 1, 1, 4, 4, 1.42, 1.10),
        ("175B", 96, 12288, 96, 8, 3, 64, 1, 18.13, 13.75),
        ("530B", 105, 20480, 128, 35, 3, 280, 1, 49.05, 37.83),
        ("1T", 128, 25600, 160, 64, 1, 512, 1, 94.42, 71.49),
    ]
    for name, layers, hidden, heads, pp, interleave, batch, micro, full_s, selective_s in rows:
        model = gpt(layers, hidden, heads, 2048, 51200)
        layout = {"tp": 8, "pp": pp, "interleave": interleave, "global_batch": batch, "micro_batch": micro}
        full = layout | {"recompute": "full", "sequence_parallel": False}
        yield Run(f"GPT {name}, full recompute", "a100", 8 * pp, model, full, full_s)
        selective = layout | {"recompute": "selective"}
        yield Run(f"GPT {name}, selective", "a100", 8 * pp, model, selective, selective_s, name == "175B")


def h100_runs():
    """Megatron-LM's model table at d98e8a64dd, and table 4 of arXiv 2407.21783. Both give TFLOP/s."""
    rows = [
        ("1.7B", 24, 2048, 1, 1, 192, 408.8),
        ("32B", 48, 7168, 8, 1, 192, 459.6),
        ("119B", 92, 10240, 8, 4, 768, 420.5),
    ]
    for name, layers, hidden, tp, pp, batch, teraflops in rows:
        sequence, vocabulary, gpus = 4096, 131072, 48 * tp * pp
        flops = 72 * batch * sequence * layers * hidden**2
        flops *= 1 + sequence / (6 * hidden) + vocabulary / (12 * layers * hidden)
        layout = {"tp": tp, "pp": pp, "global_batch": batch, "interleave": 4 if pp > 1 else 1}
        model = gpt(layers, hidden, hidden // 128, sequence, vocabulary)
        yield Run(f"GPT {name}", "h100", gpus, model, layout, flops / (gpus * teraflops * 1e12), True)
    llama = read_model("llama-3.1-405b")  # Both sources count the masked half of attention too.
    flops = 2048 * 8192 * (llama.training_flops(8192) + 6 * llama.layers * llama.hidden * 8192)
    layout = {"tp": 8, "pp": 16, "seq_len": 8192, "global_batch": 2048, "interleave": 8}
    pods = {
        "scale_out.switch_ports": 128,
        "scale_out.tiers": 3,
        "scale_out.pods": 3,
        "scale_out.oversubscription": "1:1,7:1",
    }
    yield Run("Llama 3 405B", "h100", 8192, "llama-3.1-405b", layout, flops / (8192 * 430e12), True, pods)


RUNS = [*a100_runs(), *h100_runs()]
# DeepEP, docs/legacy.md at dd758caf45: microseconds to dispatch and combine 128 tokens a rank on H800.
DEEPEP_US = {8: (77, 114), 16: (118, 195), 32: (155, 273), 64: (173, 314), 128: (192, 369), 256: (194, 360)}


def deepep_us(ranks):
    """Return one layer's dispatch and combine as `serve` runs them."""
    cluster, options = (
        rackfabric.load_cluster("h800", ranks // 8),
        {"tokens": 128, "dispatcher": "per-expert"},
    )
    results = (rackfabric.bench(cluster, name, all_plots=False, **options) for name in EXPERT_EXCHANGES)
    return [result.time_s * 1e6 for [result] in results]


def fit():
    """Find each GPU's efficiency at which the errors of its fitted rows add up to nothing."""
    from scipy.optimize import brentq

    for topology in ("a100",):
        runs = [run for run in RUNS if run.fitted and run.topology == topology]

        def error(efficiency, runs=runs):
            return sum(
                run.predicted_s({"gpu.matmul_efficiency": efficiency}) / run.measured_s - 1 for run in runs
            )

        print(f"{topology}: matmul_efficiency = {brentq(error, 0.4, 1.0, xtol=2e-3):.3f}")


def report():
    """Print the tables, and return whether the training runs are within 10% on average and 15% at worst."""
    print("| Run | GPUs | Measured (s) | Predicted (s) | Error | Fitted |\n|---|---|---|---|---|---|")
    errors = []
    for run in RUNS:
        predicted_s = run.predicted_s()
        error = predicted_s / run.measured_s - 1
        errors.append((abs(error), run.fitted))
        print(
            f"| {run.name} | {run.gpus:,} {run.topology.upper()} | {run.measured_s:.4g} | {predicted_s:.4g} "
            f"| {error:+.1%} | {'yes' if run.fitted else 'no'} |"
        )
    held_out = [error for error, fitted in errors if not fitted]
    print(f"\nAll: mean {fmean(e for e, _ in errors):.1%}, worst {max(errors)[0]:.1%}.", end=" ")
    print(f"Not fitted: mean {fmean(held_out):.1%}, worst {max(held_out):.1%}.\n")
    print("| Ranks | Dispatch (us) | Predicted | Error | Combine (us) | Predicted | Error |")
    print("|---|---|---|---|---|---|---|")
    for ranks, measured_us in DEEPEP_US.items():
        cells = (
            f"{m} | {p:.0f} | {p / m - 1:+.0%}" for m, p in zip(measured_us, deepep_us(ranks), strict=True)
        )
        print(f"| {ranks} | {' | '.join(cells)} |")
    return fmean(e for e, _ in errors) <= 0.10 and max(errors)[0] <= 0.15


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fit", action="store_true")
    if parser.parse_args().fit:
        fit()
    elif not report():
        raise SystemExit("The training runs miss their target.")
