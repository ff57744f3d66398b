"""Cutting guides: the cuts that a saw can make, the guides that lead it, and their checks."""
