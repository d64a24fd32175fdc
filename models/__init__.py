"""What a detector is. `load` is public."""

from boxwright.models.inference.model import load

__all__ = ["load"]
