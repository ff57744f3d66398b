"""Stored formats, their migrations and exports, and an output directory's record and lock."""
