"""What surrounds training: resolving options, resuming, a run's data and its folder."""
