"""From the surface of the missing bone to printable parts, their moulds and their checks."""
