"""Getting labels for a folder that has none: what to ask for next, and the table of answers."""
