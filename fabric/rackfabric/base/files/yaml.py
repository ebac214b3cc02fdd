"""YAML files, as plain data. Nothing in them is run, and aliases, which can multiply a file, are refused."""

from pathlib import Path
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.nesting import too_deep
from rackfabric.base.files.where import at_line, located


def parse_yaml(text: str, path: str | Path) -> Any:
    """Return nested lists and dicts. Every value is text, so that names such as 010 or `no` stay."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        with located(path):
            for event in yaml.parse(text, loader):
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(
                    event, yaml.CollectionEndEvent
                )
                if depth > limits.MAX_NESTING:
                    raise too_deep()
                if isinstance(event, yaml.AliasEvent):
                    raise InputError("YAML aliases (*name) are refused. Write the value out.")
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = at_line(path, mark.line + 1) if mark else path
        problem = ascii(getattr(error, "problem", None) or "it holds a control character")[1:-1][:200]
        raise InputError(f"{where}: not valid YAML: {problem}.") from None
