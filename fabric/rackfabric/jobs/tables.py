"""The schema of a job and its steps, for scenario files and for Python alike."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from rackfabric.base import limits
from rackfabric.base.errors import InputError, choose
from rackfabric.base.files.schema import Model, Names, Size, Time, advice_for, exactly_one, fold_key, one_of
from rackfabric.base.options import PLACEMENTS, TIME_FORMATS
from rackfabric.base.units import quoted
from rackfabric.collectives.matrices import Matrix, read_matrix
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES, DISPATCHERS, PER_DOMAIN


def _as_list(given: Any) -> Any:
    """Return ranks given as a NumPy array or a range as the list that a file would hold."""
    if isinstance(given, range):
        return list(given[: limits.MAX_NAMED_RANKS + 1])
    return given.tolist() if hasattr(given, "tolist") else given


def _with_text_keys(given: Any) -> Any:
    """Let Python name a late rank by its number, where a file has only text for keys."""
    return {str(ranks): delay for ranks, delay in given.items()} if isinstance(given, dict) else given


def _algorithm(given: Any) -> Any:
    if callable(given):
        return given
    return choose("algorithm", given if isinstance(given, str) else quoted(given), ("auto", *ALGORITHMS))


def _traffic(given: Any) -> Any:
    if isinstance(given, str | Path):
        return str(given)
    if not hasattr(given, "shape") and not isinstance(given, list | tuple):
        raise InputError(f'expected a file of flows, such as "flows.csv", or a matrix, not {quoted(given)}.')
    matrix = read_matrix(given)
    if not matrix.pairs.count:
        raise InputError("there are no flows, since every size off the matrix's diagonal is zero.")
    return matrix


Numbers = Annotated[str | list[int], BeforeValidator(_as_list)]
Positive = Annotated[int, Field(ge=1, le=10**9)]
Repeat = Annotated[int, Field(ge=1, le=limits.MAX_TASKS)]
Delays = Annotated[dict[str, Time], BeforeValidator(_with_text_keys)]


class StridedGroups(Model):
    """All ranks in groups of `size`, whose members are `stride` apart."""

    size: Positive
    stride: Positive = 1


Groups = Annotated[StridedGroups | Numbers | list[Numbers], BeforeValidator(_as_list)]
_MOE_KEYS = {"tokens", "hidden", "experts", "top_k"}
_OPTIONAL_MOE_KEYS = {"skew", "bytes_per_value", "dispatcher", "domain_limit"}
_PATTERNS = ("moe-dispatch", "moe-combine", "incast", "permutation", "weight-sync")
_RANK_KEYS = {"ranks", "group"}
# A step has exactly one of these.
STEP_KIND_KEYS = ("collective", "compute", "traffic", "pattern", "checkpoint", "restore")


class StepKeys(NamedTuple):
    needed: set[str]
    optional: set[str]


KEYS_OF_STEP_KIND = {
    "compute": StepKeys(set(), set()),
    "barrier": StepKeys(set(), _RANK_KEYS | {"algorithm"}),
    "collective": StepKeys({"size"}, _RANK_KEYS | {"algorithm"}),
    "traffic": StepKeys(set(), _RANK_KEYS | {"start_unit"}),
    "incast": StepKeys({"size"}, _RANK_KEYS | {"target"}),
    "checkpoint": StepKeys(set(), _RANK_KEYS),
    "restore": StepKeys(set(), _RANK_KEYS),
    "weight-sync": StepKeys({"size", "trainers"}, _RANK_KEYS | {"replicas"}),
    "permutation": StepKeys({"size"}, _RANK_KEYS),
    "moe-dispatch": StepKeys(_MOE_KEYS, _RANK_KEYS | _OPTIONAL_MOE_KEYS),
    "moe-combine": StepKeys(_MOE_KEYS, _RANK_KEYS | _OPTIONAL_MOE_KEYS),
}


class StepTable(Model):
    name: str | None = None
    after: Names | None = None
    repeat: Repeat = 1
    late: Delays = Field(default_factory=dict)
    compute: Time | None = None
    collective: Annotated[str, one_of("collective", *COLLECTIVES)] | None = None
    traffic: Annotated[str | Matrix, PlainValidator(_traffic)] | None = None
    pattern: Annotated[str, one_of("pattern", *_PATTERNS)] | None = None
    checkpoint: Size | None = None
    restore: Size | None = None
    start_unit: Annotated[str, one_of("unit", *TIME_FORMATS)] | None = None
    size: Size | None = None
    algorithm: Annotated[str | Callable[..., Any], PlainValidator(_algorithm)] = "auto"
    ranks: Numbers | None = None
    group: str | Groups | None = None
    target: Annotated[int, Field(ge=0)] = 0
    trainers: Positive = 1
    replicas: Positive = 1
    tokens: Positive = 1
    hidden: Positive = 1
    experts: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    top_k: Positive = 1
    skew: Annotated[float, Field(ge=0, le=10)] = 0.0
    bytes_per_value: Annotated[float, Field(gt=0, le=16)] = 2.0
    dispatcher: Annotated[str, one_of("dispatcher", *DISPATCHERS)] = PER_DOMAIN
    domain_limit: Positive | None = None

    _guesses = advice_for(
        {
            (
                "needs",
                "depends_on",
                "depends",
                "deps",
                "wait_for",
            ): 'name earlier steps with after = ["NAME"]',
            ("matrix", "flows", "file", "csv"): 'give a file of flows, or a matrix, as traffic = "FILE.csv"',
            ("root",): 'the root is the first of the step\'s ranks, as in ranks = "5,0-4"',
            ("incast", "permutation", "moe"): 'write pattern = "incast", "permutation" or "moe-dispatch"',
        }
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_common_mistakes(cls, data: Any) -> Any:
        given = data if isinstance(data, dict) else {}
        if fold_key(given.get("collective")).replace("_", "") == "alltoallv":
            raise InputError(
                'for all-to-all-v, give the flows in place of a collective: traffic = "FILE.csv".'
            )
        for key in ("traffic", "collective"):
            if isinstance(given.get(key), str) and given[key] in _PATTERNS:
                raise InputError(f'write pattern = "{given[key]}" in place of `{key}`.')
        if isinstance(given.get("ranks"), int):
            raise InputError('the ranks of a step are listed, not counted: ranks = "0-3".')
        return data

    @property
    def kind(self) -> str:
        given = (key for key in STEP_KIND_KEYS if getattr(self, key) is not None)
        return self.collective or self.pattern or next(given, "compute")

    @model_validator(mode="after")
    def _has_the_keys_of_its_kind(self) -> Self:
        key = exactly_one(self, *STEP_KIND_KEYS)
        needed, optional = KEYS_OF_STEP_KIND.get(self.kind, KEYS_OF_STEP_KIND["collective"])
        if self.kind == "barrier" and not self.size:
            optional = optional | {"size"}
        if missing := needed - self.model_fields_set:
            raise InputError(f"a step of {self.kind} needs `{min(missing)}`. Add it.")
        if extra := self.model_fields_set - needed - optional - {key, "name", "after", "repeat", "late"}:
            raise InputError(f"`{min(extra)}` has no meaning in a step of {self.kind}. Remove it.")
        if self.ranks is not None and self.group is not None:
            raise InputError("give `ranks` or `group`, not both.")
        return self


class JobSettings(Model):
    """Where and when a job runs."""

    name: str | None = None
    ranks: Annotated[int | Numbers, BeforeValidator(_as_list)] | None = None  # a count, or GPU numbers
    hosts: str | None = None  # of a real fabric, as Slurm lists them
    placement: Annotated[str, one_of("placement", *PLACEMENTS)] | None = None
    vpod: str | None = None
    start: Annotated[Time, Field(le=limits.MAX_START_S)] = 0.0
    repeat: Repeat = 1
    late: Delays = Field(default_factory=dict)
    groups: dict[str, Groups] = Field(default_factory=dict)
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0

    @model_validator(mode="after")
    def _placement_suits_the_ranks(self) -> Self:
        if self.hosts is not None and (self.ranks is not None or self.placement):
            raise InputError("`hosts` gives the job's GPUs. Leave out `ranks` and `placement`.")
        if self.placement and isinstance(self.ranks, str | list):
            raise InputError(
                "`placement` chooses GPUs for a count of ranks, such as ranks = 72, and this job lists its "
                "GPUs. Give a count, or leave out `placement`."
            )
        return self
