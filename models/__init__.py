"""What a detector is. `load` is public."""

from boxwright.models.inference.loading import load

__all__ = ["load"]
