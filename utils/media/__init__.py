"""Where detect.py's images come from, and where its results go."""
