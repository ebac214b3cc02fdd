"""Which figures of the shipped presets are fitted, which presets share each, and what is expected of it.

Expected times are those with which NCCL 2.30 ranks its algorithms (src/graph/tuning.cc), less the wire.
Expected efficiencies are its usable link rates and the plateaus in Stas Bekman's Machine Learning
Engineering. A spread of 0.5 means "likely within a factor of 1.6".
"""

from dataclasses import dataclass

from rackfabric.calibration.fit import Unknown

_US = 1e-6
AMPERE = ("a100",)
HOPPER = ("h100", "h200", "h800")
BLACKWELL = ("b200", "gb200-nvl72", "gb300-nvl72")
INSTINCT = ("mi300x", "mi355x")

_NETWORK_STEPS = ("library.scale_out_step", "library.low_latency_scale_out_step")


@dataclass(frozen=True)
class Vendor:
    """Presets that run one library, and so are fitted together."""

    families: tuple[tuple[str, ...], ...]
    unknowns: tuple[Unknown, ...]

    @property
    def systems(self) -> tuple[str, ...]:
        return sum(self.families, ())


def _of_a_library(scope: tuple[str, ...]) -> list[Unknown]:
    """Few sweeps cross a network, so all of a vendor's presets share what happens there."""
    return [
        Unknown("library.scale_out_step", scope, 12 * _US, 0.12),
        Unknown("library.low_latency_scale_out_step", scope, 5 * _US, 0.12),
        Unknown("library.scale_up_message", scope, 0.2 * _US, 0.7),
        Unknown("library.two_network_efficiency", scope, 0.96, 0.04),
    ]


def _of_a_family(scope: tuple[str, ...], launch_s: float) -> list[Unknown]:
    return [
        Unknown("library.launch", scope, launch_s, 0.2),
        Unknown("library.scale_up_step", scope, 2.5 * _US, 0.4),
        Unknown("library.low_latency_scale_up_step", scope, 0.3 * _US, 0.7),
        Unknown("library.low_latency_efficiency", scope, 0.4, 0.3),
        Unknown("library.ramp", scope, 4 * _US, 1.0),
        Unknown("library.own_piece_cost", scope, 0.2, 0.7),
        Unknown("library.exchange_efficiency", scope, 0.95, 0.04),
    ]


_NVIDIA = AMPERE + HOPPER + BLACKWELL
VENDORS = (
    Vendor(
        (AMPERE, HOPPER, BLACKWELL),
        (
            *_of_a_library(_NVIDIA),
            *(u for family in (AMPERE, HOPPER, BLACKWELL) for u in _of_a_family(family, 10 * _US)),
            Unknown("scale_up.efficiency", AMPERE, 0.8, 0.04),
            Unknown("scale_up.efficiency", HOPPER, 0.82, 0.04),
            Unknown("scale_up.efficiency", BLACKWELL, 0.78, 0.04),
            Unknown("library.in_switch_efficiency", HOPPER, 0.85, 0.06),
            Unknown("library.in_switch_efficiency", BLACKWELL, 0.77, 0.06),
            Unknown("library.in_switch_step", HOPPER + BLACKWELL, 12 * _US, 0.25),
            Unknown("library.in_switch_scaling", BLACKWELL, 0.97, 0.04),
        ),
    ),
    Vendor(
        (INSTINCT,),
        (
            *_of_a_library(INSTINCT),
            *_of_a_family(INSTINCT, 15 * _US),
            Unknown("scale_up.efficiency", ("mi300x",), 0.73, 0.04),
            Unknown("scale_up.efficiency", ("mi355x",), 0.73, 0.04),
        ),
    ),
)

# Presets of hardware that nobody has measured: the relative that lends its figures, and those not lent.
BORROWERS = {
    "vera-rubin-nvl72": ("b200", ()),
    "helios": (
        "mi355x",
        (
            "scale_up.efficiency",
            "library.launch",
            "library.ramp",
            "library.own_piece_cost",
            "library.exchange_efficiency",
        ),
    ),
}


def habits_of(publisher: str) -> list[Unknown]:
    """Return what sets one publisher apart: its harness's launch cost, and its network's latency.

    They are fitted and then dropped, so that a preset gets the middle of the publishers and not the
    habits of the one that published most.
    """
    return [
        Unknown("harness", (publisher,), 1.0, 0.5, scales=("library.launch",)),
        Unknown("network", (publisher,), 1.0, 0.5, scales=_NETWORK_STEPS),
    ]
