"""MedPCFM (arXiv:2606.24433), its baselines and its studies."""
