"""A model's mixture of experts: its gating, the dispatcher that software runs, and its transfers."""

from functools import lru_cache
from math import hypot
from statistics import NormalDist

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.gating import Gating, expert_odds, skew_with_spread
from rackfabric.collectives.names import ALL_TO_ALL, COMBINE, DISPATCH, PER_DOMAIN, PER_EXPERT, PER_GPU
from rackfabric.jobs.tasks import Collective
from rackfabric.workloads.llm.passes import ConcurrentOps, Operation
from rackfabric.workloads.llm.roofline import BF16_BYTES
from rackfabric.workloads.llm.shape import Experts

_SCALE_BYTES = 4 / 128  # an FP8 token carries an FP32 scale for every 128 values
# Megatron's and Primus's recipes run DeepEP or Hybrid-EP. These frameworks call the collective library.
_TRAINING_DISPATCHERS = dict.fromkeys(("nemo", "torchtitan", "maxtext", "llm-foundry"), ALL_TO_ALL)
# vLLM and SGLang decode with DeepEP's low-latency kernels, and TensorRT-LLM with its one-sided ones.
_DECODING_DISPATCHERS = {"trtllm": PER_GPU}


def usual_dispatcher(software: str, decodes: bool = False) -> str:
    """Return the dispatcher that a framework or an engine commonly runs. Decoding saves the second hop."""
    if decodes:
        return _DECODING_DISPATCHERS.get(software, PER_EXPERT)
    return _TRAINING_DISPATCHERS.get(software, PER_DOMAIN)


@lru_cache(maxsize=64)
def gating_of(experts: Experts, spread: float = 0.0, domain_limit: int | None = None) -> Gating:
    """Return a model's gating. `spread` is the popularity's standard deviation, over its mean."""
    skew = skew_with_spread(experts.count, experts.per_token, spread)
    return Gating(
        experts.count, experts.per_token, skew, experts.groups, experts.groups_per_token, domain_limit or None
    )


def dispatched_value_bytes(precision: str) -> float:
    """Return the size of a dispatched value. FP4 models send FP8; results always come back in BF16."""
    return 1 + _SCALE_BYTES if precision in ("fp8", "mxfp8", "fp4") else BF16_BYTES


def expert_ops(
    dispatcher: Dispatcher, groups: Ints, values: float, precision: str, repeat: int = 1
) -> list[ConcurrentOps]:
    """Return the dispatch and combine of every row of `groups`. A rank's tokens have so many `values`."""

    def exchange(label: str, name: str, value_bytes: float) -> ConcurrentOps:
        work = Collective(name, groups, values * value_bytes, dispatcher, repeat, lockstep=True)
        return (Operation("expert", label, work),)

    return [
        exchange("expert dispatch", DISPATCH, dispatched_value_bytes(precision)),
        exchange("expert combine", COMBINE, BF16_BYTES),
    ]


def busiest_load_ratio(gating: Gating, ep: int, tokens: float) -> float:
    """Return the expected load of the busiest of `ep` GPUs over the mean, when each sends `tokens` tokens.

    A GPU is busy because its experts are popular, and by chance. The two add as independent deviations.
    """
    if ep == 1:
        return 1.0
    variance = (1 - gating.top_k / gating.experts) / (tokens * gating.top_k) * (1 - 1 / ep)
    # Blom's estimate of the largest of `ep` normal samples, in standard deviations.
    by_chance: float = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25)) * variance**0.5
    return min(1 + hypot(by_chance, _hottest_ratio(gating, ep) - 1), ep)


@lru_cache(maxsize=256)
def _hottest_ratio(gating: Gating, ep: int) -> float:
    return float(gating.picks(ep).max()) * ep / gating.top_k if gating.skew else 1.0


def unpicked_share(gating: Gating, held: int, picks: float) -> float:
    """Return the share of a GPU's `held` experts that none of its `picks` falls on."""
    if not gating.skew or held == 1:
        return float((1 - 1 / held) ** picks)
    popularity = expert_odds(gating.experts, gating.top_k, gating.skew) * (gating.experts / gating.top_k)
    return float(np.mean((1 - 1 / held) ** (picks * popularity)))


def extra_tensor_copies(experts: Experts | None, ep: int) -> int:
    """Return how many more copies of a token an MoE block sends in a tensor group than a dense block does.

    Tensor parallelism splits an expert like any block, so each dispatched copy is gathered and summed.
    """
    if not experts or ep == 1:
        return 0
    return experts.per_token if experts.shared_width else experts.per_token - 1
