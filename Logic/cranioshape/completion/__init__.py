"""From a defective bone to an estimate and samples of the missing bone."""
