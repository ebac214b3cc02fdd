"""The size of a model's checkpoint."""

# BF16 weights, and in FP32 their master copy and Adam's two moments. MLPerf Storage's sizes are the same.
_BYTES_PER_PARAMETER = 2 + 3 * 4


def checkpoint_bytes(parameters: int) -> float:
    return float(_BYTES_PER_PARAMETER * parameters)
