"""What `rackfabric list` shows: the shipped topologies, scenarios, studies, models and collectives."""

from collections.abc import Mapping

from rackfabric.present.answer import Answer, Table

_HEADINGS = {
    "topologies": "Topologies, for -t",
    "scenarios": "Scenarios, for run",
    "studies": "Studies, for run, or for sweep, plan and resilience",
    "models": "Models, for train and serve",
    "collectives": "Collectives and their algorithms, for bench",
}


def catalog_answer(shipped: Mapping[str, Mapping[str, str]]) -> Answer:
    tables = [
        Table(_HEADINGS[kind], ["name", "about"], list(items.items())) for kind, items in shipped.items()
    ]
    return Answer(
        title="Shipped with rackfabric",
        finding="`rackfabric init NAME` writes a commented copy of a topology, scenario or study.",
        data={
            kind: [{"name": name, "about": about} for name, about in items.items()]
            for kind, items in shipped.items()
        },
        rows=[
            {"kind": kind, "name": name, "about": about}
            for kind, items in shipped.items()
            for name, about in items.items()
        ],
        tables=tables,
        short=tables,
    )
