"""Real fabrics and other simulators' networks. A reader returns a `Site`, or ASTRA-sim's dimensions."""
