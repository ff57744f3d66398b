"""Settings, results and errors. Imports nothing that Slicer lacks."""
