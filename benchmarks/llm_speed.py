"""Time the largest questions about models against their targets, in CPU seconds. Exits with 1 on a miss."""

import sys
import time
from pathlib import Path

import rackfabric

MEASURED = Path(__file__).with_name("measured")
TODAY = {"library.software": "today"}
LLAMA_3 = {"tp": 8, "pp": 16, "interleave": 8, "seq_len": 8192, "global_batch": 2048}


def step(topology, racks, **options):
    return rackfabric.train(rackfabric.load_cluster(topology, racks), "llama-3.1-405b", **LLAMA_3, **options)


def search(model, settings=None, **options):
    return rackfabric.search_layouts(
        rackfabric.load_cluster("helios", 16, settings=settings), model, **options
    )


def purchase():
    """Plan six designs, in two phases, for two training jobs and a service."""
    moe = {"model": "deepseek-v3", "precision": "fp8", "global_batch": 4096, "pp": 4, "ep": 64}
    dense = {"model": "llama-3.1-70b", "zero": 3, "tp": 1, "global_batch": 256}
    service = {"model": "deepseek-v3", "prefill_gpus": 144, "context": 8192, "tokens": 4}
    systems = [{"label": f"H{n}", "topology": "helios", "scale_out.nics_per_gpu": n} for n in (1, 2)]
    study = {
        "cluster": TODAY,
        "job": [
            {"ranks": 1024, "train": moe},
            {"ranks": 256, "train": dense},
            {"ranks": 288, "serve": service},
        ],
        "vary": {
            "system": [*systems, {"label": "GB300", "topology": "gb300-nvl72"}],
            "scale_out.oversubscription": ["1:1", "7:1"],
        },
        "plan": {"phases": [32, 128], "rank_by": "cost_per_million_tokens", "contenders": 0},
    }
    return rackfabric.plan(study, workers=1)


def requests(model, **options):
    load = {"arrival_rate": 500, "requests": 10_000, "length_spread": 0.5}
    return rackfabric.serve(rackfabric.load_cluster("helios", 16), model, **load, **options)


CASES = [
    ("Llama 405B step, 16,384 H100", 20, lambda: step("h100", 2048)),
    ("Llama 405B step, 16,384 MI455X", 20, lambda: step("helios", 256, ranks=16384)),
    ("Llama 405B search, 16 racks", 60, lambda: search("llama-3.1-405b")),
    ("The same, 2,048 x 8,192 tokens", 60, lambda: search("llama-3.1-405b", global_batch=2048, seq_len=8192)),
    (
        "The same, with today's software",
        20,
        lambda: search("llama-3.1-405b", TODAY, global_batch=2048, seq_len=8192),
    ),
    ("A plan of six designs for three tenants", 15, purchase),
    ("DeepSeek-V3 search, 16 racks", 60, lambda: search("deepseek-v3")),
    ("10,000 requests to Llama 70B, 16 racks", 10, lambda: requests("llama-3.1-70b", tp=2)),
    (
        "10,000 requests to DeepSeek-V3, 16 racks, two pools",
        10,
        lambda: requests("deepseek-v3", prefill_racks=6),
    ),
    ("The published training runs", 180, lambda: rackfabric.validate(MEASURED / "training.csv")),
    ("The published serving runs", 180, lambda: rackfabric.validate(MEASURED / "serving.csv")),
]


def main():
    print("| Case | CPU time (s) |\n|---|---|")
    missed = False
    for name, target_s, run in CASES:
        start_s = time.process_time()
        run()
        took_s = time.process_time() - start_s
        missed |= took_s > target_s
        print(f"| {name} | {took_s:.1f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
