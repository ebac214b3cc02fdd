"""Tell a fabric's format by its content."""

from pathlib import Path

from rackfabric.base.errors import InputError
from rackfabric.base.files.text import read_text
from rackfabric.formats.fabrics import astra, htsim, ibnetdiscover, simai, slurm
from rackfabric.formats.fabrics.site import Site

_SITES = (
    (ibnetdiscover.is_ibnetdiscover, ibnetdiscover.parse_ibnetdiscover),
    (slurm.is_slurm_conf, slurm.parse_conf),
    (htsim.is_topo, htsim.parse_topo),
    (simai.is_simai, simai.parse_simai),
    (slurm.is_slurm_yaml, slurm.parse_topologies),
)


def parse_network(text: str, path: Path) -> Site | list[astra.Dimension] | None:
    """Return what a file describes, or None if it is in none of these formats."""
    if astra.is_astra(text):
        return astra.parse_astra(text, path)
    return next((parse(text, path) for fits, parse in _SITES if fits(text)), None)


def read_site(path: Path) -> Site:
    found = parse_network(read_text(path), path)
    if isinstance(found, list) or (found and found.servers.get("rack.gpus", 1) > 1):
        raise InputError(f"{path}: this file describes the GPUs' own network too. Give it with -t.")
    if found is None:
        raise InputError(
            f"{path}: this is no fabric that rackfabric knows. Give the output of ibnetdiscover or of "
            "`scontrol show topology`, or Slurm's topology.conf or topology.yaml."
        )
    return found
