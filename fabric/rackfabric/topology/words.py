"""Settings and kinds of part in words, for labels and sentences."""

_WHOLE = {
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
_PARTS = {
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
_KINDS_OF_PART = {
    "rack*": "a rack",
    "rack*/gpu*": "a GPU",
    "rack*/gpu*/nic*": "a NIC",
    "rack*/gpu*/link*": "a scale-up cable",
    "scale-up-links": "a scale-up cable",
    "scale-out-links": "a scale-out cable",
    "rack*/switch*": "a scale-up switch",
    "rack*/switch-tray*": "a switch tray",
    "plane*": "a plane",
    "plane*/leaf*": "a leaf switch",
    "plane*/spine*": "a spine switch",
    "plane*/core*": "a core switch",
    "plane*/border*": "a border switch",
}


def parts_in_words(pattern: str) -> str:
    """Return `plane*/leaf*` as "a leaf switch". A pattern for only some parts of a kind stays as it is."""
    return _KINDS_OF_PART.get(pattern, pattern)


def setting_in_words(key: str) -> str:
    """Return `scale_up.link_rate` as "scale-up link rate". Anything but a dotted key stays as it is."""
    if key in _WHOLE or "." not in key:
        return _WHOLE.get(key, key)
    words = " " + key.removeprefix("library.").removeprefix("gpu.").replace(".", " ").replace("_", " ") + " "
    for plain, written in _PARTS.items():
        words = words.replace(f" {plain} ", f" {written} ")
    return words.strip() + " time" * key.endswith(("_step", "_message"))
