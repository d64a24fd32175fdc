"""What a run shows of itself: tables, plots and drawn images."""

from . import drawing, plots, tables, validation
from .board import Board
from .lines import epoch_line, losses

__all__ = ["Board", "drawing", "epoch_line", "losses", "plots", "tables", "validation"]
