"""Users' text made safe to show."""

WIDTH = 100  # The characters in a line of terminal output.
_HARMLESS = "\u00a0\u200c\u200d"  # the non-breaking space, and the joiners that scripts and emoji need


def printable(text: object, keep: str = "") -> str:
    """Return text with control characters escaped, except those in `keep`, so that it is safe to print."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() or c in _HARMLESS or c in keep else repr(c)[1:-1] for c in plain)
