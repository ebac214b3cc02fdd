"""The ways in which a model divides among GPUs, as far as training and serving have them in common."""

from rackfabric.base.errors import InputError
from rackfabric.workloads.llm.shape import ModelShape

USUAL_TP = 8


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def valid_tps(shape: ModelShape) -> list[int]:
    """Return the numbers of GPUs over which the attention heads split evenly."""
    return [tp for tp in divisors(shape.heads) if shape.kv_heads % tp == 0 or tp % shape.kv_heads == 0]


def check_tensor_parallel(shape: ModelShape, tp: int) -> None:
    if tp not in valid_tps(shape):
        raise InputError(
            f"tp is {tp}, which does not divide the {shape.heads} attention heads and {shape.kv_heads} "
            f"key/value heads of {shape.name}. Use one of: {_listed(valid_tps(shape))}."
        )


def check_has_experts(shape: ModelShape, ep: int, **expert_options: float | str) -> None:
    """For a model without experts, refuse an `ep` above 1 and any of `expert_options` that is set."""
    for name, value in {"ep": ep if ep > 1 else 0, **expert_options}.items():
        if value and shape.experts is None:
            raise InputError(
                f"{name} is {str(value).lower()}, but {shape.name} has no experts. Leave {name} out."
            )


def check_expert_parallel(shape: ModelShape, ep: int) -> None:
    if shape.experts and shape.experts.count % ep:
        raise InputError(
            f"ep is {ep}, which does not divide the {shape.experts.count} experts of {shape.name}. "
            f"Use one of: {_listed(divisors(shape.experts.count))}."
        )


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:16]))
