"""`Stretches` reads as the plain array does."""

import numpy as np
import pytest

from rackfabric.topology.stretches import Stretches


@pytest.mark.parametrize("seed", range(5))
def test_every_way_of_reading_gives_what_the_plain_array_gives(seed):
    rng = np.random.default_rng(seed)
    first, last = (np.repeat(rng.integers(3, size=9), rng.integers(4, size=9)).astype(float) for _ in "ab")
    parts = [Stretches.of(first), Stretches.constant(7.0, 0), Stretches.constant(5.0, 4), Stretches.of(last)]
    plain, stretches = np.r_[first, [5.0] * 4, last], Stretches.joined(parts)
    rows = rng.integers(len(plain), size=50)
    assert list(stretches.whole()) == list(plain)
    assert list(stretches[rows]) == list(plain[rows])
    for start, stop in np.sort(rng.integers(len(plain) + 1, size=(40, 2))).tolist():
        assert list(stretches[start:stop]) == list(plain[start:stop])
        if (only := stretches.only_value(slice(start, stop))) is not None:
            assert set(plain[start:stop]) == {only}
    assert stretches.only_value(slice(len(first), len(first) + 4)) == 5.0
