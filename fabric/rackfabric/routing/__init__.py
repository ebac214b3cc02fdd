"""Which share of a transfer crosses which link. Nothing here knows about collectives or time."""
