"""From a clinic's table to the typed covariates of each scan."""
