"""Stores a file with its secrets blanked out, and fills them in again when the file comes back to a node.

Start at `files`. It looks into compressed files and archives through `containers` and `compression`, and has
`checksums` mend what it changes. The script's own file is never changed.
"""
