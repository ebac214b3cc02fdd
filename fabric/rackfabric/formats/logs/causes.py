"""The faults that NCCL's and RCCL's own messages state."""

import re
from typing import NamedTuple

from rackfabric.view.words import shortened


class StatedCause(NamedTuple):
    """What a message means, and the host that printed it, if the line tells."""

    cause: str
    host: str


TCP = "TCP in place of RDMA"
NO_GPU_DIRECT = "GPUDirect RDMA is off"
NO_PEER_TO_PEER = "peer-to-peer copies between GPUs are off"
NO_ANSWER = "a NIC got no answer from its peer"
PORT_DOWN = "a NIC's port went down"
NO_PINNED_MEMORY = "memory cannot be registered with the NIC"
GPU_ERROR = "a GPU or its scale-up link reported a hardware error"
OUT_OF_MEMORY = "a GPU is out of memory"

# "NET/IB : No device found" is left out: it is normal where a plug-in serves the network.
_MESSAGES = {
    TCP: r"Using network Socket|via NET/Socket",
    NO_GPU_DIRECT: r"GPU Direct RDMA Disabled for HCA|NCCL_NET_GDR_LEVEL set by environment to (?:0|LOC)\b",
    NO_PEER_TO_PEER: r"NCCL_P2P_DISABLE set by environment to 1|NCCL_P2P_LEVEL set by environment to LOC",
    NO_ANSWER: r"Got completion .{0,200}?(?:status=|error )12\b|IBV_WC_RETRY_EXC_ERR",
    PORT_DOWN: r"Got (?:non-fatal )?async (?:error )?event.{0,80}?port error",
    NO_PINNED_MEMORY: r"Call to ibv_reg_mr\w{0,10} failed",
    GPU_ERROR: r"uncorrectable (?:ECC|NVLink) error",
    OUT_OF_MEMORY: r"(?:CUDA|Cuda|HIP) failure .{0,80}?out of memory",
}
_MESSAGE = re.compile("|".join(f"({pattern})" for pattern in _MESSAGES.values()))
_WARNING = re.compile(r"([^\s:\]>]{1,100}):\d{1,9}:\d{1,9} \[\d.{0,200}?[NR]CCL WARN (.*)")
_ERROR = re.compile(r"([^\s:\]>]{1,100}): Test (\w+) failure \S+ '(.*?)(?: \(run with| / |'|$)")
_OF_A_PEER = "remote process exited"
_MOST_QUOTED = 120
_HOST = re.compile(r"([^\s:\]>]{1,100})(?::\d{1,9}:\d{1,9} \[\d|: Test )")


def stated_cause(line: str) -> StatedCause | None:
    """Return the fault that a line of a log states, if any."""
    if ("CCL " not in line and "failure" not in line) or not (message := _MESSAGE.search(line[:1000])):
        return None
    host = _HOST.search(line, 0, message.start())
    return StatedCause(list(_MESSAGES)[(message.lastindex or 1) - 1], host[1] if host else "")


class ErrorTracker:
    """Finds the `error` that stopped a run: the host that raised it, and the library's own words."""

    def __init__(self) -> None:
        self.error = ""
        self._last_warning: dict[str, str] = {}  # by host

    def read(self, line: str) -> None:
        if "CCL WARN" in line and (warning := _WARNING.search(line[:1000])):
            self._last_warning[warning[1]] = warning[2]
        elif " failure " in line and (error := _ERROR.search(line[:1000])):
            host, library, message = error.groups()
            # The first error counts, unless it only says that another rank has stopped.
            if not self.error or (_OF_A_PEER in self.error and _OF_A_PEER not in message):
                self.error = f"{host} raised {_quote(message)}"
                if library.endswith("CCL") and host in self._last_warning:
                    self.error += f" after the warning {_quote(self._last_warning[host])}"


def _quote(message: str) -> str:
    text = "".join(c for c in " ".join(message.split()) if c.isprintable())
    return f'"{shortened(text, _MOST_QUOTED)}"'
