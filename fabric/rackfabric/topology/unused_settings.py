"""Settings that other settings make meaningless. Giving one is an error, so that none is silently ignored."""

from collections.abc import Collection, Mapping
from operator import attrgetter

from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import fold_key
from rackfabric.topology.settings import Settings

# Each entry is (setting, values, others): when the setting has one of the values, the others have no effect.
_UNUSED = (
    ("scale_up.design", ("mesh", "torus"), ("scale_up.switches",)),
    ("scale_up.design", ("mesh", "pcie", "switched"), ("scale_up.shape", "scale_up.wrap")),
    (
        "scale_up.design",
        ("mesh", "pcie", "torus"),
        ("scale_up.switches_per_tray", "scale_up.links_per_switch"),
    ),
    ("scale_up.design", ("mesh", "switched", "torus"), ("scale_up.host_rate",)),
    ("routing.scale_out", ("spray", "adaptive", "even"), ("routing.connections",)),
    ("halls.count", ("1",), ("halls.distance", "halls.oversubscription")),
)
TORUS_KEYS = tuple(f"scale_up.{key}" for key in ("design", "shape", "wrap", "link_rate", "latency"))
_BETWEEN_DOMAINS = ("routing.scale_out", "routing.connections")


def settings_unused_with(choice: str, value: object) -> list[str]:
    """Return the settings that have no effect when the setting `choice` has this value."""
    return [
        key
        for name, values, keys in _UNUSED
        if name == choice and fold_key(str(value)) in values
        for key in keys
    ]


def is_wiring(key: str) -> bool:
    """Tell whether a setting describes generated wiring, which an imported graph does not have."""
    generated = key.startswith(("rack.", "scale_up.", "scale_out.", "halls.", "vpods."))
    return (generated and key != "scale_up.efficiency") or key in (*_BETWEEN_DOMAINS, "routing.relay")


def refuse_wiring_settings(given: Mapping[str, object]) -> None:
    """Raise InputError if an imported graph is given a setting of generated wiring."""
    is_torus = fold_key(given.get("scale_up.design")) == "torus"
    for key, value in given.items():
        sets_wiring = is_wiring(key) and not (is_torus and key in TORUS_KEYS)
        if sets_wiring or (key == "racks" and str(value).strip() != "1"):
            what = (
                "a torus, which is one domain. Set scale_up.shape"
                if is_torus
                else "an imported graph, which is one domain. Remove it"
            )
            raise InputError(f"{key} has no meaning for {what}.")


def refuse_unused_settings(settings: Settings, given: Collection[str]) -> None:
    """Raise InputError if one of the `given` keys would change nothing."""
    scale_out = settings.scale_out
    if scale_out and scale_out.design == "dragonfly" and scale_out.striping == "packed":
        raise InputError("scale_out.striping is about spines, and a dragonfly has none. Remove it.")
    for key in given:
        if key in ("halls.rack_pitch", "halls.row_pitch") and not settings.halls.racks_per_row:
            raise InputError(f"{key} is part of a floor plan. Set halls.racks_per_row too.")
        if (key in _BETWEEN_DOMAINS or key.startswith("halls.")) and scale_out is None:
            raise InputError(
                f"{key} has no meaning without a scale-out network. Remove it, or set scale_out.nic_rate."
            )
    for choice, _, _ in _UNUSED:
        value = attrgetter(choice)(settings)
        for key in settings_unused_with(choice, value):
            if attrgetter(key)(settings) != attrgetter(key)(Settings(name="defaults")):
                raise InputError(
                    f"{key} has no meaning when {choice} is {value}. Remove it, or change {choice}."
                )
