"""Meshes, volumes and grids, and their operations."""
