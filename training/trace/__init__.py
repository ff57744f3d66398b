"""TRACE (arXiv:2608.22131), its baselines and its ablations."""
