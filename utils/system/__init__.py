"""Ranks, devices, signals, files and the console."""
