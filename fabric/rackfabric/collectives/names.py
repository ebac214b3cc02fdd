"""The names of the collectives and algorithms. `--help` reads this file, so it imports nothing."""

COLLECTIVES = (
    *("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"),
    *("reduce", "gather", "scatter", "send-recv", "barrier"),
)

# Each algorithm, and where in this package its table of builders is.
ALGORITHMS = {
    "ring": "rings:BUILDERS",
    "tree": "trees:BUILDERS",
    "halving-doubling": "halving:BUILDERS",
    "direct": "direct:BUILDERS",
    "hierarchical": "hierarchical:BUILDERS",
    "in-switch": "hierarchical:IN_SWITCH_BUILDERS",
}

# The two exchanges of a mixture of experts, and the ways in which libraries move their tokens.
DISPATCH, COMBINE = EXPERT_EXCHANGES = ("moe-dispatch", "moe-combine")
PER_DOMAIN, PER_GPU, PER_EXPERT, ALL_DOMAINS, ALL_TO_ALL = DISPATCHERS = (
    "per-domain",
    "per-gpu",
    "per-expert",
    "all-domains",
    "all-to-all",
)
