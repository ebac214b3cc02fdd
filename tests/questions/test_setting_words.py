"""Labels name settings in words."""

import pytest

from rackfabric.questions.cluster_summary import setting_in_words


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("scale_up.link_rate", "scale-up link rate"),
        ("library.low_latency_scale_out_step", "low-latency scale-out step time"),
        ("gpu.hbm_efficiency", "HBM efficiency"),
        ("library.launch", "launch time of a collective"),
        ("switch prices", "switch prices"),
    ],
)
def test_a_key_becomes_words(key, words):
    assert setting_in_words(key) == words
