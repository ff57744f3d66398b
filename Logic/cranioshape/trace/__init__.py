"""TRACE: from a raw head scan to the fitted template."""
