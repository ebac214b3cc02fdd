"""Real fabrics and other simulators' networks, as plain data. One file reads each format."""
