import math
import random

import numpy as np
import pytest

from rackfabric.base import units as u
from rackfabric.base.errors import InputError


@pytest.mark.parametrize(
    ("parse", "written", "expected"),
    [
        (u.parse_size, "7.2 GB", 7_200_000_000),
        (u.parse_size, "7,2 GB", 7_200_000_000),
        (u.parse_size, "0,125GB", 125_000_000),
        (u.parse_size, " 1 gib ", 2**30),
        (u.parse_size, "1\u00a0GIB", 2**30),
        (u.parse_size, "8G", 2**33),
        (u.parse_size, "8k", 8192),
        (u.parse_size, "1e9", 1e9),
        (u.parse_size, "1,000,000", 1e6),
        (u.parse_size, "1.000.000 bytes", 1e6),
        (u.parse_size, "1 000 000", 1e6),
        (u.parse_size, "1,000.5 kB", 1_000_500),
        (u.parse_size, "1.000,5 kB", 1_000_500),
        (u.parse_size, np.int64(12), 12),
        (u.parse_size, 0, 0),
        (u.parse_rate, "800 Gb/s", 100e9),
        (u.parse_rate, "800Gbps", 100e9),
        (u.parse_rate, "800 gbps", 100e9),
        (u.parse_rate, "100 GB / s", 100e9),
        (u.parse_rate, "100 GBps", 100e9),
        (u.parse_rate, "1.6 TBIT/S", 200e9),
        (u.parse_rate, "1 GiB/s", 2**30),
        (u.parse_time, "5 MS", 0.005),
        (u.parse_time, "35 \u00b5s", 35e-6),
        (u.parse_time, "35 \u03bcs", 35e-6),
        (u.parse_time, "1.5 min", 90),
        (u.parse_time, "1 y", 31_536_000),
        (u.parse_time, 0, 0),
        (u.parse_length, "0.5 km", 500),
        (u.parse_flops, "5.03 PFLOP/s", 5.03e15),
        (u.parse_flops, "312 tflops", 312e12),
        (u.parse_power, "1,5 kW", 1500),
        (u.parse_ratio, "4 : 1", 4),
        (u.parse_ratio, "3:2", 1.5),
        (u.parse_ratio, 4, 4),
        (u.parse_share, "0.5 %", 0.005),
        (u.parse_share, 0.005, 0.005),
        (u.parse_number, "-7,25", -7.25),
        (u.parse_sizes, "1KiB:8KiB", [1024, 2048, 4096, 8192]),
        (u.parse_sizes, "1kB:1MB:10", [1e3, 1e4, 1e5, 1e6]),
        (u.parse_sizes, "8:31", [8, 16]),
        (u.parse_sizes, "1MB,1GB", [1e6, 1e9]),
        (u.parse_sizes, "128,256", [128, 256]),
        (u.parse_sizes, "1,5 MB; 2 MB", [1.5e6, 2e6]),
        (u.parse_sizes, [8, "1K"], [8, 1024]),
        (u.parse_numbers, "4 - 6, 0,8-13:2", [4, 5, 6, 0, 8, 10, 12]),
        (u.parse_numbers, [3, np.int64(1), "5-6"], [3, 1, 5, 6]),
    ],
)
def test_a_quantity_reads_exactly(parse, written, expected):
    assert parse(written) == expected


@pytest.mark.parametrize(
    ("parse", "written", "cause"),
    [
        (u.parse_size, "800gb", "bits or bytes"),
        (u.parse_size, "1 Gb", "bits or bytes"),
        (u.parse_size, "1,000", "decimal comma or separate thousands"),
        (u.parse_size, "-1 GB", "negative"),
        (u.parse_size, "1 GB/s", "unknown unit"),
        (u.parse_size, "2 EB", "limit"),
        (u.parse_size, "1e-999", "too small"),
        (u.parse_size, "1e", "not a size"),
        (u.parse_size, "1 2", "not a size"),
        (u.parse_size, math.nan, "not a size"),
        (u.parse_size, "inf", "not a size"),
        (u.parse_size, True, "not a size"),
        pytest.param(u.parse_size, 10**5000, "too large", id="huge"),
        (u.parse_rate, 800, "no unit"),
        (u.parse_rate, "800gb", "bits or bytes"),
        (u.parse_rate, "800 gb/s", "bits or bytes"),
        (u.parse_rate, "800 GBPS", "bits or bytes"),
        (u.parse_rate, "800G", "bits or bytes"),
        (u.parse_rate, "0 GB/s", "above zero"),
        (u.parse_time, 5, "no unit"),
        (u.parse_time, "5 m", "unknown unit"),
        (u.parse_time, "1e999 s", "too large"),
        (u.parse_flops, 0, "above zero"),
        (u.parse_power, "5 mW", "ambiguous"),
        (u.parse_ratio, "4:0", "above zero"),
        (u.parse_share, 5, "from 0 to 1"),
        (u.parse_sizes, "0:1GB", "above zero"),
        (u.parse_sizes, "1:1GB:1", "above 1"),
        (u.parse_sizes, "1:1GB:1.000001", "limit"),
        (u.parse_sizes, "7,2 GB", "ambiguous"),
        (u.parse_sizes, "1,000", "ambiguous"),
        (u.parse_sizes, "", "from 1 to"),
        (u.parse_numbers, "0-999999999999999", "out of range"),
        (u.parse_numbers, "5-2", "must rise"),
        (u.parse_numbers, "0-4,3", "3 is listed twice"),
        (u.parse_numbers, [True], "whole numbers"),
        (u.parse_numbers, [-1], "whole numbers"),
        (u.parse_numbers, "", "empty"),
    ],
)
def test_a_bad_quantity_is_refused_with_its_cause(parse, written, cause):
    with pytest.raises(InputError, match=cause):
        parse(written)


def test_numbers_must_be_below_the_bound():
    assert u.parse_numbers("70-71", below=72) == [70, 71]
    with pytest.raises(InputError, match="from 0 to 71"):
        u.parse_numbers("70-72", below=72)


def test_quantities_are_shown_in_their_nearest_unit():
    sizes = [0, 999, 7.2e9, 2**24, 999_999, 1.024e6]
    assert [u.format_size(s) for s in sizes] == ["0 B", "999 B", "7.2 GB", "16 MiB", "1 MB", "1.024 MB"]
    assert [u.format_time(t) for t in (0, 4.8e-3, 35e-6)] == ["0 s", "4.8 ms", "35 us"]
    assert [u.format_time(t) for t in (100.4, 120, 630)] == ["100.4 s", "2 min", "10.5 min"]
    assert u.format_rate(1.8e12) == "1.8 TB/s"
    assert u.format_numbers([0, 1, 2, 80, 96, 98, 100, 102, 7]) == "0-2,80,96-102:2,7"


def test_what_is_shown_reads_back():
    rng = random.Random(1)
    for _ in range(300):
        amount = 10 ** rng.uniform(0, 15)
        assert u.parse_size(u.format_size(amount)) == pytest.approx(amount, rel=1e-3)
        assert u.parse_rate(u.format_rate(amount)) == pytest.approx(amount, rel=1e-3)
        assert u.parse_time(u.format_time(amount / 1e9)) == pytest.approx(amount / 1e9, rel=1e-3)
        numbers = rng.sample(range(30), rng.randint(1, 30))
        for listed in (numbers, sorted(numbers)):
            assert u.parse_numbers(u.format_numbers(listed)) == listed


def test_any_text_gives_finite_numbers_or_an_input_error():
    rng = random.Random(2)
    pieces = [
        *"0019.,:-+ e%/_';\0\u0663\u212a\u0130",
        "GB",
        "b",
        "s",
        "ms",
        "W",
        "m",
        "1e308",
        "flops",
        "000",
    ]
    parsers = [getattr(u, name) for name in dir(u) if name.startswith("parse_")]
    read = 0
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 6)))
        for parse in parsers:
            try:
                assert np.isfinite(parse(text)).all()
                read += 1
            except InputError:
                pass
    assert read > 300
