"""Progress, threads, subprocesses, device selection and `torchrun`."""
