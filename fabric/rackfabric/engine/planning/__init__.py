"""Plan each transfer before it is simulated: choose its algorithm, route its phases, and time it alone."""
