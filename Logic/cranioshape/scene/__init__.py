"""The only code that imports slicer.

It runs in Slicer's own Python, so it needs nothing but the numpy, scipy and VTK bundled there.
"""
