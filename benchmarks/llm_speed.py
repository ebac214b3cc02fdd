"""Time the largest questions about models against their targets, in CPU seconds. Exits with 1 on a miss."""

import sys
import time
from pathlib import Path

import rackfabric

MEASURED = Path(__file__).with_name("measured")
LLAMA_3 = {"tp": 8, "pp": 16, "interleave": 8, "seq_len": 8192, "global_batch": 2048}


def step(topology, racks, **options):
    return rackfabric.train(rackfabric.load_cluster(topology, racks), "llama-3.1-405b", **LLAMA_3, **options)


def search(model, **options):
    return rackfabric.search_layouts(rackfabric.load_cluster("helios", 16), model, **options)


def requests(model, **options):
    load = {"arrival_rate": 500, "requests": 10_000, "length_spread": 0.5}
    return rackfabric.serve(rackfabric.load_cluster("helios", 16), model, **load, **options)


CASES = [
    ("Llama 405B step, 16,384 H100", 20, lambda: step("h100", 2048)),
    ("Llama 405B step, 16,384 MI455X", 20, lambda: step("helios", 256, ranks=16384)),
    ("Llama 405B search, 16 racks", 60, lambda: search("llama-3.1-405b")),
    ("The same, 2,048 x 8,192 tokens", 60, lambda: search("llama-3.1-405b", global_batch=2048, seq_len=8192)),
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
