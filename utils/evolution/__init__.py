"""--evolve: a genetic search around the training loop."""

from .driver import ModelFacts, is_search, search

__all__ = ["ModelFacts", "is_search", "search"]
