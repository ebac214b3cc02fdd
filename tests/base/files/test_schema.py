import math
from typing import Annotated

import pytest
from pydantic import Field, ValidationError

from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import Model, Rate, Size, one_of, validate


class Step(Model):
    size: Size
    design: Annotated[str, one_of("design", "rail-only", "fat-tree")] = "fat-tree"
    repeat: int = Field(1, ge=1)
    weight: float = 1.0
    ranks: str | tuple[int, ...] = ()
    link_rates: dict[str, Rate] = Field(default_factory=dict)


class Scenario(Model):
    job_steps: tuple[Step, ...]


def test_keys_and_choices_match_in_any_spelling():
    step = {"SIZE": "1 kB", "Design": "Rail_Only", "link rates": {"A-b": "8 Gb/s"}}
    (read,) = validate(Scenario, {"Job-Steps": [step]}, "a.toml").job_steps
    assert (read.size, read.design, read.link_rates) == (1000, "rail-only", {"A-b": 1e9})
    with pytest.raises(ValidationError, match="frozen"):
        read.size = 2


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"sise": 1}, ": unknown key 'sise'. Did you mean 'size'?"),
        ({}, ": the key 'size' is missing"),
        ({"size": 1, "Size": 2}, ": 'size' and 'Size' are the same key"),
        ({"size": "1,000"}, ".size: '1,000' is ambiguous"),
        ({"size": 1, "design": "fat-tre"}, ".design: unknown design 'fat-tre'. Did you mean 'fat-tree'?"),
        ({"size": 1, "design": 3}, ".design: unknown design '3'"),
        ({"size": 1, "repeat": 0}, ".repeat: must be greater than or equal to 1, not 0"),
        ({"size": 1, "repeat": 1.5}, ".repeat: expected a whole number, not 1.5"),
        ({"size": 1, "repeat": True}, ".repeat: expected a number, not true or false"),
        ({"size": 1, "ranks": [0, True]}, ".ranks: expected a number, not true or false"),
        ({"size": 1, "ranks": [0, "x"]}, ".ranks[1]: expected a whole number, not 'x'"),
        ({"size": 1, "weight": math.nan}, ".weight: expected a finite number"),
        ({"size": 1, "link_rates": {"\x1b": 5}}, ".link_rates.'\\x1b': the rate 5 has no unit"),
        (3, ": expected a table of keys, not 3"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fault(step, message):
    with pytest.raises(InputError) as error:
        validate(Scenario, {"job_steps": [{"size": 1}, step]}, "a.toml")
    assert str(error.value).startswith(f"a.toml: job_steps[1]{message}")
