"""JSON and YAML as plain data, and the limit on nesting, which applies to TOML and XML too.

No message quotes a JSON file's content, which may be private. Nothing in a YAML file is run.
"""

import json
import re
from pathlib import Path
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError, at_line, located
from rackfabric.base.files.text import read_text

# The strings and comments of JSON and TOML. An unclosed string matches too, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def read_json(path: str | Path) -> Any:
    """Return the value in a JSON file."""
    return parse_json(read_text(path, limits.MAX_JSON_BYTES), path)


def parse_json(text: str, path: str | Path) -> Any:
    """Return the value in `text`, which was read from `path`."""
    with located(path):
        if not text.strip():
            raise InputError("the file is empty.")
        check_brackets(text)
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{at_line(path, error.lineno)}: not valid JSON: {_json_problem(error)}"
            ) from None
        except RecursionError:
            raise too_deep() from None
        except ValueError:
            raise InputError("a number has thousands of digits. Shorten it.") from None


def _json_problem(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :].lstrip()
    if not rest or error.msg.startswith("Unterminated"):
        return "it ends too early. Was the file cut short?"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if rest[0] in "'\u201c\u201d\u2018\u2019":
        return 'text takes straight double quotes (").'
    if rest[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return "remove the comma after the last item."
    return f"{error.msg.removesuffix(' at')} at column {error.colno}."


def parse_yaml(text: str, path: str | Path) -> Any:
    """Return nested lists and dicts. Every value is text, so names such as 010 or `no` are kept."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        with located(path):
            for event in yaml.parse(text, loader):
                if isinstance(event, yaml.CollectionStartEvent):
                    depth += 1
                elif isinstance(event, yaml.CollectionEndEvent):
                    depth -= 1
                if depth > limits.MAX_NESTING:
                    raise too_deep()
                if isinstance(event, yaml.AliasEvent):  # Nested aliases can expand a small file to gigabytes.
                    raise InputError("YAML aliases (*name) are refused. Write the value out.")
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = at_line(path, mark.line + 1) if mark else path
        problem = ascii(getattr(error, "problem", None) or "it holds a control character")[1:-1][:200]
        raise InputError(f"{where}: not valid YAML: {problem}.") from None


def too_deep() -> InputError:
    """Return the error for input that is nested past the limit."""
    return InputError(f"tables and lists are nested deeper than the limit of {limits.MAX_NESTING} levels.")


def check_brackets(text: str) -> None:
    """Refuse JSON or TOML whose brackets nest past the limit, in far less time than parsing it would take."""
    brackets = (
        _STRING_OR_COMMENT.sub("", text)
        .encode(errors="replace")
        .translate(_BRACES_TO_BRACKETS, _NOT_BRACKETS)
    )
    for _ in range(limits.MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # Each pass removes the innermost level.
    if b"[]" in brackets or b"[" * (limits.MAX_NESTING + 1) in brackets:
        raise too_deep()


def check_nesting(data: Any) -> None:
    """Raise if parsed data is nested past the limit, so that later code can safely recurse over it."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limits.MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep()
