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
