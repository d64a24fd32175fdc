"""From the user's files to the index: description, discovery, formats, scan and download."""
