"""What serving reports."""

from dataclasses import dataclass

from rackfabric.results import Result, Row, flat_row


@dataclass(frozen=True)
class DecodePoint:
    """Decoding at one batch size. `time_per_token_s` is `compute_s + hbm_s + network_s + launch_s`.

    Those are the kernels that arithmetic bounds, the kernels that HBM bounds, what transfers add, and the
    kernels' fixed costs. `limited_by` names the largest of the first three. `tokens_per_s_per_gpu` counts
    the decode GPUs in use.
    """

    batch: int
    time_per_token_s: float
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    compute_s: float
    hbm_s: float
    network_s: float
    launch_s: float
    limited_by: str
    fits: bool


@dataclass(frozen=True)
class ServeResult(DecodePoint, Result):
    """A deployment at its own batch size, and as `curve` at sizes up to the largest that fits.

    `time_to_first_token_s` is `prefill_s + kv_transfer_s`, with no queue. Memory is a decode GPU's.
    `stranded_gpus` are outside the job but in its racks, and too few there for another whole group. The
    `_low_s` and `_high_s` figures are the ends of the error bands.
    """

    model: str
    topology: str
    parameters: int
    active_parameters: int
    decode_gpus: int
    prefill_gpus: int
    idle_gpus: int
    replicas: int
    tp: int
    ep: int
    context: int
    precision: str
    cache_precision: str
    overlap: bool
    data_mover: str
    time_to_first_token_s: float
    prefill_s: float
    prefill_tokens_per_s_per_gpu: float
    kv_transfer_s: float
    kv_transfer_bytes: float
    weight_bytes_per_gpu: float
    kv_cache_bytes_per_gpu: float
    memory_bytes_per_gpu: float
    hbm_bytes: float
    max_batch: int
    warnings: tuple[str, ...]
    curve: tuple[DecodePoint, ...] = ()
    stranded_gpus: int = 0
    software: str = ""
    expert_tp: int = 0
    pp: int = 1
    prefill_tp: int = 0
    prefill_ep: int = 0
    draft_tokens: int = 0
    acceptance: float = 0.0
    expert_skew: float = 0.0
    graphs: bool = True
    engine: str = ""
    time_per_token_low_s: float = 0.0
    time_per_token_high_s: float = 0.0
    time_to_first_token_low_s: float = 0.0
    time_to_first_token_high_s: float = 0.0

    @property
    def rows(self) -> list[Row]:
        return [flat_row(self)]
