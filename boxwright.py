"""Gives a checkout its package name: with a `__path__`, this module is the package of its folder."""

from pathlib import Path
from typing import TYPE_CHECKING

__path__ = [str(Path(__file__).resolve().parent)]

if TYPE_CHECKING:
    import detect
    import export
    import models
    import train
    import utils
    import val

    __all__ = ["detect", "export", "models", "train", "utils", "val"]
