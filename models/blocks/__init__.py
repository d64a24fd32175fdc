"""The layers that detectors are made of, by job. `table.py` gives each its name in a model yaml.

A block is built from its input's channel count and then its arguments, and maps (batch, channels, rows, columns) maps.
"""
