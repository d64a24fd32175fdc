"""Declaring and parsing options; each command's options; hyp files."""
