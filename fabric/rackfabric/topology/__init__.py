"""GPUs, NICs, switches, links, parts and faults. Nothing here knows about traffic."""
