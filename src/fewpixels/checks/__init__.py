"""How far a figure can be trusted: the table of findings, and `assess`."""
