"""Gives a checkout its package name: with a `__path__`, this module is the package of its folder."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]
