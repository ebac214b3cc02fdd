"""Many runs of a scenario, as data: sweeps, plans and failure trials."""
