"""Real fabrics and other simulators' networks. A reader returns a `Site`, or ASTRA-sim's dimensions."""

from collections.abc import Callable
from pathlib import Path

from rackfabric.base.errors import InputError
from rackfabric.base.files.text import read_text
from rackfabric.formats.fabrics.astra import Dimension, parse_astra
from rackfabric.formats.fabrics.cables import parse_cables
from rackfabric.formats.fabrics.htsim import parse_topo
from rackfabric.formats.fabrics.ibnetdiscover import parse_ibnetdiscover
from rackfabric.formats.fabrics.simai import parse_simai
from rackfabric.formats.fabrics.site import Site
from rackfabric.formats.fabrics.slurm import parse_slurm_conf, parse_slurm_yaml

# Each takes the text and its path, and returns None for text in another format. They are tried in order.
_READERS: tuple[Callable[[str, Path], Site | list[Dimension] | None], ...] = (
    parse_astra,
    parse_ibnetdiscover,
    parse_slurm_conf,
    parse_topo,
    parse_simai,
    parse_slurm_yaml,
)


def parse_network(text: str, path: Path) -> Site | list[Dimension] | None:
    """Return the network that a file describes, or None if no reader knows its format."""
    return next(filter(None, (parse(text, path) for parse in _READERS)), None)


def read_site(path: Path) -> Site:
    """Return the scale-out network in a file that `--fabric` names."""
    text = read_text(path)
    network = parse_network(text, path) or parse_cables(text, path)
    if network is None:
        raise InputError(
            f"{path}: this is no fabric that rackfabric knows. Give the output of ibnetdiscover or of "
            "`scontrol show topology`, Slurm's topology.conf or topology.yaml, or a CSV of cables with the "
            "columns from and to."
        )
    if isinstance(network, list) or network.servers.get("rack.gpus", 1) > 1:
        raise InputError(f"{path}: this file describes the GPUs' own network too. Give it with -t.")
    return network
