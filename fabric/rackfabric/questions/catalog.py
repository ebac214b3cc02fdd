"""List the files that come with rackfabric, and copy one for the user to edit."""

import re
from pathlib import Path

from rackfabric.base.errors import InputError, choose
from rackfabric.base.files import shipped
from rackfabric.base.files.existing import digest_of, free_path
from rackfabric.base.files.toml import read_toml
from rackfabric.base.files.write import write_bytes
from rackfabric.collectives.catalog import BUILDERS
from rackfabric.cost.prices import SHIPPED_PRICES
from rackfabric.questions.scenario.tables import STUDY_TABLES
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table
from rackfabric.workloads.llm.models import model_names, read_model

_DATA_FILE = re.compile(r'^[^#\n]*?"([\w-]+\.(?:csv|graphml))"', re.MULTILINE)  # named outside a comment
_HEADINGS = {
    "topologies": "Topologies, for -t",
    "scenarios": "Scenarios, for run",
    "studies": "Studies, for run, or for sweep, plan and resilience",
    "models": "Models, for train and serve",
    "collectives": "Collectives and their algorithms, for bench",
}


def list_shipped() -> dict[str, dict[str, str]]:
    """Return the names of the topologies, scenarios, studies, models and collectives, with a line on each.

    Examples
    --------
    >>> list_shipped()["collectives"]["all-to-all"]
    'direct, hierarchical'
    """
    topologies = {path.stem: read_toml(path).get("description", "") for path in _shipped_files("topologies")}
    catalog: dict[str, dict[str, str]] = {"topologies": topologies, "scenarios": {}, "studies": {}}
    for path in _shipped_files("scenarios"):
        tables = read_toml(path)
        kind = "studies" if tables.keys() & STUDY_TABLES else "scenarios"
        catalog[kind][path.stem] = tables.get("title", "")
    return catalog | {
        "models": {n: f"{read_model(n).parameters / 1e9:,.1f} billion parameters" for n in model_names()},
        "collectives": {name: ", ".join(algorithms) for name, algorithms in BUILDERS.items()},
    }


def catalog_answer() -> Answer:
    """Return what `rackfabric list` shows."""
    catalog = list_shipped()
    tables = [
        Table(_HEADINGS[kind], ["name", "about"], list(items.items())) for kind, items in catalog.items()
    ]
    data = {
        kind: [{"name": name, "about": about} for name, about in items.items()]
        for kind, items in catalog.items()
    }
    return Answer(
        title="Shipped with rackfabric",
        finding=["`rackfabric init NAME` writes a commented copy of a topology, scenario or study."],
        data=data,
        rows=[{"kind": kind, **item} for kind, items in data.items() for item in items],
        tables=tables,
        short_tables=tables,
    )


def init(name: str = "starter", path: str | Path | None = None, *, force: bool = False) -> list[Path]:
    """Copy a shipped file to edit, with the data files that it names, and return the files written.

    Parameters
    ----------
    name
        A shipped scenario or topology, or "prices".
    path
        The file or folder to write to. By default NAME.toml.
    force
        Replace a file that is already there. If it differs, it is kept with ".old" added to its name.

    Examples
    --------
    >>> [path.name for path in init("torus")]
    ['torus.toml', 'torus-4x4.graphml']
    """
    files = {path.stem: path for kind in ("topologies", "scenarios") for path in _shipped_files(kind)}
    files["prices"] = SHIPPED_PRICES
    source = files[choose("scenario or topology", name, sorted(files))]
    target = Path(path or source.name)
    target = target / source.name if target.is_dir() else target
    copies = {target: source}
    for data_file in _DATA_FILE.findall(source.read_text(encoding="utf-8")):
        copies[target.with_name(data_file)] = source.with_name(data_file)
    for copy in copies:
        if copy.exists() and not force:
            raise InputError(f"{copy} is already there. Name another file, or pass --force to replace it.")
    for copy, original in copies.items():
        content = original.read_bytes()
        content = _with_heading_commented_out(content) if copy == target else content
        if copy.is_file() and (old := copy.read_bytes()) != content:
            kept = copy.with_name(f"{copy.name}.old")
            write_bytes(free_path(kept, digest_of(copy), lambda _: False), old)
        write_bytes(copy, content)
    return list(copies)


def _with_heading_commented_out(text: bytes) -> bytes:
    """Turn a scenario's title and finding into comments, since they may not hold once it is edited."""
    return re.sub(rb"(?m)^(?=(title|finding) = )", b"# ", text)


def _shipped_files(kind: shipped.Kind) -> list[Path]:
    return [shipped.find(kind, name) for name in shipped.names(kind)]
