"""One reader for each format of labels. `kinds.py` says what a format is, and `table.py` lists them."""
