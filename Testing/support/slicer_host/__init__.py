"""A fake Slicer application, for tests only.

MRML, its logics, rendering and `slicer.util` are Slicer's own, from slicer-core. Qt is PySide6
restricted to PythonQt's API. CTK's and Slicer's widgets are fakes of their public interfaces.
"""
