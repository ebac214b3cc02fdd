"""Routing on random PCIe servers, and on random servers whose GPUs share NICs."""

from contextlib import suppress
from itertools import product

import numpy as np
import pytest

from rackfabric import InputError, load_cluster
from random_clusters import DESIGNS, helios, pick, random_settings
from routing.oracles import check_columns_and_sums, check_near_the_least_time

PCIE = {"scale_up.design": "pcie"}


def pcie_settings(rng, design):
    while True:
        settings = {
            key: value for key, value in random_settings(rng, design).items() if "scale_up" not in key
        }
        settings |= PCIE | {"scale_up.switches": pick(rng, 1, 2, 2, 3), "scale_up.link_rate": "400 GB/s"}
        settings["scale_out.gpus_per_nic"] = pick(rng, 1, 2)
        with suppress(InputError):
            load_cluster(helios(), settings=settings)
            return settings


def sharing_settings(rng, design):
    while True:
        settings = random_settings(rng, design) | {"scale_out.gpus_per_nic": pick(rng, 2, 2, 3)}
        with suppress(InputError):
            load_cluster(helios(), settings=settings)
            return settings


@pytest.mark.parametrize("settings_of", [pcie_settings, sharing_settings])
@pytest.mark.parametrize("seed", range(24))
def test_pairs_are_routed_exactly_if_the_graph_has_a_path(settings_of, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    check_columns_and_sums(settings_of(rng, DESIGNS[seed % 4]), rng, monkeypatch)


@pytest.mark.parametrize(
    ("settings_of", "seed"), [*product([pcie_settings], range(16)), *product([sharing_settings], range(24))]
)
def test_balanced_routes_are_near_a_linear_program(settings_of, seed):
    rng = np.random.default_rng(seed)
    check_near_the_least_time(lambda: settings_of(rng, DESIGNS[seed % 4]), rng)
