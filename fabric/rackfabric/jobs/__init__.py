"""Jobs: steps, their dependencies, groups of ranks and placement. They are the only way into the engine."""
