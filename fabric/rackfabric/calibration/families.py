"""The parameters fitted for the shipped presets: which presets share each one, and its prior.

The priors for times are those that NCCL 2.30 uses to rank its algorithms (src/graph/tuning.cc), minus the
time on the wire. The priors for efficiencies come from NCCL's usable link rates and from the plateaus in Stas
Bekman's Machine Learning Engineering. A spread of 0.5 means "likely within a factor of 1.6".
"""

from dataclasses import dataclass

from rackfabric.calibration.fit import Parameter

_US = 1e-6
AMPERE = ("a100", "polaris")
HOPPER = ("h100", "h200", "h800")
BLACKWELL = ("b200", "gb200-nvl72", "gb300-nvl72")
INSTINCT = ("mi300x", "mi355x")

_NETWORK_STEPS = (
    *("library.scale_out_step", "library.low_latency_scale_out_step"),
    *("library.network_ring_step", "library.bulk_network_ring_step"),
)


@dataclass(frozen=True)
class Vendor:
    """Presets that run one library, and so are fitted together."""

    families: tuple[tuple[str, ...], ...]
    parameters: tuple[Parameter, ...]

    @property
    def systems(self) -> tuple[str, ...]:
        return sum(self.families, ())


def _vendor_parameters(scope: tuple[str, ...]) -> list[Parameter]:
    """Return the parameters that all of a vendor's presets share, because few sweeps cross a network."""
    return [
        Parameter("library.scale_out_step", scope, 12 * _US, 0.12),
        Parameter("library.low_latency_scale_out_step", scope, 5 * _US, 0.12),
        Parameter("library.scale_up_message", scope, 0.2 * _US, 0.7),
        Parameter("library.two_network_efficiency", scope, 0.96, 0.06),
    ]


def _family_parameters(scope: tuple[str, ...], launch_s: float) -> list[Parameter]:
    return [
        Parameter("library.launch", scope, launch_s, 0.2),
        Parameter("library.scale_up_step", scope, 2.5 * _US, 0.4),
        Parameter("library.low_latency_scale_up_step", scope, 0.3 * _US, 0.7),
        Parameter("library.low_latency_efficiency", scope, 0.4, 0.3),
        Parameter("library.ramp", scope, 4 * _US, 1.0),
        Parameter("library.own_piece_cost", scope, 0.2, 0.7),
        Parameter("library.exchange_efficiency", scope, 0.95, 0.04),
    ]


def _nccl_network_parameters(scope: tuple[str, ...], spread: float = 1.0) -> list[Parameter]:
    """Return the costs of NCCL's work between domains, with priors `spread` times as wide as usual."""
    return [
        Parameter("library.network_ring_step", scope, 1.5 * _US, 0.7 * spread),
        Parameter("library.bulk_network_ring_step", scope, 5 * _US, 0.7 * spread),
        Parameter("library.scale_out_message", scope, 1 * _US, 0.3 * spread),
        Parameter("library.network_exchange_efficiency", scope, 0.95, 0.04 * spread**2),
    ]


_NVIDIA = AMPERE + HOPPER + BLACKWELL
VENDORS = (
    Vendor(
        (AMPERE, HOPPER, BLACKWELL),
        (
            *_vendor_parameters(_NVIDIA),
            *_nccl_network_parameters(_NVIDIA),
            # Slingshot is driven through libfabric, and this machine's NICs hang off its CPU.
            *_nccl_network_parameters(("polaris",), spread=3),
            Parameter("scale_out.efficiency", ("polaris",), 0.9, 0.3),
            Parameter("library.scale_out_step", ("polaris",), 12 * _US, 0.5),
            Parameter("library.low_latency_scale_out_step", ("polaris",), 5 * _US, 0.5),
            # The prior comes from 384 GB/s measured where 640 were expected.
            Parameter("library.ll128_efficiency", BLACKWELL, 0.6, 0.15, is_fitted_between_domains=True),
            *(p for family in (AMPERE, HOPPER, BLACKWELL) for p in _family_parameters(family, 10 * _US)),
            Parameter("scale_up.efficiency", AMPERE, 0.8, 0.04),
            Parameter("scale_up.efficiency", HOPPER, 0.82, 0.04),
            Parameter("scale_up.efficiency", BLACKWELL, 0.78, 0.04),
            Parameter("library.in_switch_efficiency", HOPPER, 0.85, 0.06),
            Parameter("library.in_switch_efficiency", BLACKWELL, 0.77, 0.06),
            Parameter("library.in_switch_step", HOPPER + BLACKWELL, 12 * _US, 0.25),
            Parameter("library.in_switch_scaling", BLACKWELL, 0.97, 0.04),
        ),
    ),
    Vendor(
        (INSTINCT,),
        (
            *_vendor_parameters(INSTINCT),
            Parameter("library.network_exchange_efficiency", INSTINCT, 0.95, 0.04),
            *_family_parameters(INSTINCT, 15 * _US),
            Parameter("scale_up.efficiency", ("mi300x",), 0.73, 0.04),
            Parameter("scale_up.efficiency", ("mi355x",), 0.73, 0.04),
        ),
    ),
)

_AMPERE_INSIDE = ("scale_up.efficiency", *(p.key for p in _family_parameters(AMPERE, 0.0)))
_NOT_FROM_POLARIS = (
    *("scale_out.efficiency", "library.network_exchange_efficiency"),  # Its NICs are behind its CPU.
    *("library.scale_up_message", "library.two_network_efficiency"),  # All NVIDIA presets share these.
)
# Presets of hardware that nobody has measured copy their fitted figures from a similar preset. Each entry
# gives that preset, and the figures that are not copied.
COPIED_FIGURES = {
    "vera-rubin-nvl72": ("b200", ()),
    "gh200": ("polaris", (*_AMPERE_INSIDE, *_NOT_FROM_POLARIS)),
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


def publisher_factors(publisher: str) -> list[Parameter]:
    """Return one publisher's own factors on the launch cost, the network's latency and the network's rate.

    They are fitted and then discarded. This way a preset reflects a typical publisher, rather than the one
    who published the most sweeps.
    """
    return [
        Parameter("harness", (publisher,), 1.0, 0.5, scales=("library.launch",)),
        Parameter("network", (publisher,), 1.0, 0.5, scales=_NETWORK_STEPS),
        Parameter("hosts", (publisher,), 1.0, 0.08, scales=("library.two_network_efficiency",)),
    ]
