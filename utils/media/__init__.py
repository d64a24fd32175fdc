"""Where detect.py's images come from, and where its results go."""

from .names import output_stems
from .outputs import Outputs
from .reader import Reader
from .sources import find_sources

__all__ = ["Outputs", "Reader", "find_sources", "output_stems"]
