"""Datasets: from the user's files to one index, and from the index to batches."""
