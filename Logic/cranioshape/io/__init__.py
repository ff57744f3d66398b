"""Meshes, volumes and tables on disk, to and from typed values in LPS millimetres."""
