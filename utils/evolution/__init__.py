"""--evolve: a genetic search around the training loop."""
