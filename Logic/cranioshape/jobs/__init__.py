"""One file for each command: read the inputs, compute in typed stages, write the results."""
