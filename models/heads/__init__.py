"""One place for each head: its layers, decoding, assignment and loss."""
