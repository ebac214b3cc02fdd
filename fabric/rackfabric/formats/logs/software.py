"""What a log tells of the library's version and the transport, and the settings that are not modelled.

These facts travel with a run's environment variables, under the keys `VERSION` and `TRANSPORT`.
"""

import re
from collections import Counter
from collections.abc import Iterable

from rackfabric.view.words import first_few

VERSION, TRANSPORT = "version", "transport"
MODELLED = r"NCCL_(?:ALGO|PROTO|NVLS_ENABLE|COLLNET_ENABLE|PXN_DISABLE|NCHANNELS_PER_NET_PEER)"

_VERSION = re.compile(r"[NR]CCL version ?:? ?(\d{1,2}\.\d{1,3}\.\d{1,3})|[nr]ccl-library=([1-9]\d{4})\b")
_PROVIDER = re.compile(r"(?:NET/OFI Selected [Pp]rovider is |(?<!\w)FI_PROVIDER=[\"']?)(efa|cxi)\b")
_ADAPTER = re.compile(r"\[\d{1,3}\][\w.+-]{1,60}:\d{1,2}/(IB|RoCE)\b")
_TRANSPORTS = {"efa": "efa", "cxi": "slingshot", "IB": "infiniband", "RoCE": "roce"}
_SET = re.compile(r"(?<!\w)([NR]CCL_[A-Z0-9_]{1,60})(?:=[^\s;]| set by environment)")
# These only say where things are, what is printed, or how long to wait.
_HARMLESS = re.compile(
    r"[NR]CCL_(?:DEBUG\w*|SOCKET_(?:IFNAME|FAMILY)|IB_(?:GID_INDEX|TIMEOUT|RETRY_CNT)|COMM_ID|RAS_\w+"
    r"|TESTS?_\w+|\w*(?:HOME|ROOT|DIR|PATH|VERSION|DUMP_FILE))"
)
_MOST_NAMED = 8


def reported_software(line: str) -> dict[str, str]:
    """Return the version and the transport, as far as one line tells them."""
    found = {}
    if ("CCL version" in line or "ccl-library" in line) and (version := _VERSION.search(line)):
        found[VERSION] = version[1] or version[2]
    if "NET/" in line or "FI_PROVIDER" in line:
        # A host may also list an adapter of its front-end network, so the commonest kind counts.
        kinds = _PROVIDER.findall(line) or (_ADAPTER.findall(line) if "NET/IB : Using" in line else [])
        for kind, _ in Counter(kinds).most_common(1):
            found[TRANSPORT] = _TRANSPORTS[kind]
    return found


def unmodelled_in(text: str) -> dict[str, str]:
    """Return the library's other variables that some text sets. Values may be private, so none is kept."""
    names = _SET.findall(text)
    return {name: "set" for name in names if not (re.fullmatch(MODELLED, name) or _HARMLESS.fullmatch(name))}


def unmodelled_notes(keys: Iterable[str]) -> list[str]:
    """Return a note that names any variables among `keys` that the prediction cannot follow."""
    names = sorted(key for key in keys if key not in (VERSION, TRANSPORT) and not re.fullmatch(MODELLED, key))
    named = first_few(names, _MOST_NAMED)
    return [f"Not modelled, so the prediction has the default: {named}."] if names else []
