"""Which preset has the GPU that a log or a trace names."""

import re

PRESET_OF_GPU = {
    "MI455X": "helios",
    "MI355X": "mi355x",
    "MI325X": "mi325x",
    "MI300X": "mi300x",
    "GB300": "gb300-nvl72",
    "GB200": "gb200-nvl72",
    "GH200": "gh200",
    "B300": "b300",
    "B200": "b200",
    "L40S": "l40s",
    "RTX PRO 6000": "rtx-pro-6000",
    "H200": "h200",
    "H100": "h100",
    "H800": "h800",
    "A100": "a100",
}
# Words in the names of cards that have no NVSwitch, and so match no preset.
_WITHOUT_NVSWITCH = {"PCIE", "NVL"}


def preset_of_gpu(gpu_name: str | None) -> str | None:
    words = set(re.findall("[A-Z0-9]+", (gpu_name or "").upper()))
    if words & _WITHOUT_NVSWITCH:
        return None
    return next((preset for gpu, preset in PRESET_OF_GPU.items() if set(gpu.split()) <= words), None)
