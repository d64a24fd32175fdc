"""What a run shows of itself: tables, plots and drawn images."""

from . import drawing, lines, plots, tables, validation
from .board import Board

__all__ = ["Board", "drawing", "lines", "plots", "tables", "validation"]
