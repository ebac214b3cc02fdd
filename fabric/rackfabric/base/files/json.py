"""JSON files: model configs and benchmark logs. No message quotes their content, which may be private."""

import json
from pathlib import Path
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.nesting import check_brackets, too_deep
from rackfabric.base.files.text import read_text
from rackfabric.base.files.where import at_line, located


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
            raise InputError(f"{at_line(path, error.lineno)}: not valid JSON: {_problem(error)}") from None
        except RecursionError:
            raise too_deep() from None
        except ValueError:
            raise InputError("a number has thousands of digits. Shorten it.") from None


def _problem(error: json.JSONDecodeError) -> str:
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
