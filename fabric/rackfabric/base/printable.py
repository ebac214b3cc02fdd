"""Users' text made safe to show."""

WIDTH = 100  # of what is printed in a terminal
_HARMLESS = "\u00a0\u200c\u200d"  # the non-breaking space, and the joiners that scripts and emoji need


def printable(text: object, keep: str = "") -> str:
    """Return text with control characters but those to `keep` spelled out, so that it drives no terminal."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() or c in _HARMLESS or c in keep else repr(c)[1:-1] for c in plain)
