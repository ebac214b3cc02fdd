"""`RunLengthArray` reads as the plain array does."""

import numpy as np
import pytest

from rackfabric.base.arrays import RunLengthArray


@pytest.mark.parametrize("seed", range(5))
def test_every_way_of_reading_gives_what_the_plain_array_gives(seed):
    rng = np.random.default_rng(seed)
    first, last = (np.repeat(rng.integers(3, size=9), rng.integers(4, size=9)).astype(float) for _ in "ab")
    parts = [
        RunLengthArray.of(first),
        RunLengthArray.constant(7.0, 0),
        RunLengthArray.constant(5.0, 4),
        RunLengthArray.of(last),
    ]
    plain, encoded = np.r_[first, [5.0] * 4, last], RunLengthArray.joined(parts)
    rows = rng.integers(len(plain), size=50)
    assert list(encoded.whole()) == list(plain)
    assert list(encoded[rows]) == list(plain[rows])
    for start, stop in np.sort(rng.integers(len(plain) + 1, size=(40, 2))).tolist():
        assert list(encoded[start:stop]) == list(plain[start:stop])
        if (only := encoded.only_value(slice(start, stop))) is not None:
            assert set(plain[start:stop]) == {only}
    assert encoded.only_value(slice(len(first), len(first) + 4)) == 5.0
