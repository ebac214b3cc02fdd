"""Settings in words, for labels and sentences."""

import re

_SETTINGS = {
    "gpu.collective_share": "compute lost to collectives",
    "gpu.graph_launch": "launch time in a graph",
    "gpu.kernel_launch": "launch time of a kernel",
    "gpu.serving_hbm_efficiency": "HBM efficiency in serving",
    "gpu.tensor_overlap": "overlap of tensor-parallel transfers",
    "library.launch": "launch time of a collective",
    "library.ramp": "ramp-up of a transfer",
    "library.two_network_efficiency": "efficiency on both networks at once",
    "scale_out.cable_latency_per_metre": "cable latency for each metre",
    "scale_out.nic_latency": "NIC latency",
    "scale_out.nic_rate": "NIC rate",
    "scale_up.host_rate": "PCIe rate to the host",
}
_SPELLINGS = {
    "scale up": "scale-up",
    "scale out": "scale-out",
    "low latency": "low-latency",
    "in switch": "in-switch",
    "matmul": "matrix multiply",
    "hbm": "HBM",
    "fp4": "FP4",
    "flops": "FLOPS",
    "ll128": "LL128",
    "nic": "NIC",
}


def setting_in_words(key: str) -> str:
    """Return `scale_up.link_rate` as "scale-up link rate". Anything but a dotted key stays as it is."""
    if key in _SETTINGS or "." not in key:
        return _SETTINGS.get(key, key)
    words = key.removeprefix("library.").removeprefix("gpu.").replace(".", " ").replace("_", " ")
    for plain, written in _SPELLINGS.items():
        words = re.sub(rf"\b{plain}\b", written, words)
    return f"{words} time" if key.endswith(("_step", "_message")) else words
