"""The process group of a job that runs under `torchrun`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from cranioshape.schema.settings import AUTO_DEVICE

# The other processes wait while the main one analyses a cohort or scores a method.
_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def select_shard[Value](self, items: Mapping[str, Value]) -> dict[str, Value]:
        """Return this process's shard of `items`."""
        return dict(list(items.items())[self.rank :: self.world_size])

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Wait for all processes, and return each one's `value` in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            from torch import distributed

            distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block in the main process, then in the others, which can reuse its files."""
        if not self.is_main_process:
            self.barrier()
        yield
        if self.is_main_process:
            self.barrier()


SINGLE_PROCESS = DistributedContext()


def supports_nccl(device_type: str) -> bool:
    """Return whether this process can use NCCL, which refuses two processes on one GPU."""
    import torch

    return (
        device_type == "cuda"
        and torch.distributed.is_nccl_available()
        and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
    )


@contextmanager
def join_process_group(device_name: str = AUTO_DEVICE) -> Iterator[DistributedContext]:
    """Join the processes that `torchrun` started, if it started this one.

    Args:
        device_name: The device of the tensors that the processes exchange.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield SINGLE_PROCESS
        return
    import torch
    from torch import distributed

    from cranioshape.runtime.device import select_device

    if distributed.is_initialized():  # by a script that runs several jobs
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
        return
    device = select_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # All processes must use one backend, though their machines may differ.
    store, rank, world_size = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
    store = distributed.PrefixStore("cranioshape", store)
    store.set(f"nccl/{rank}", str(supports_nccl(device.type)))
    uses_nccl = all(store.get(f"nccl/{index}") == b"True" for index in range(world_size))
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if uses_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=_TIMEOUT,
    )
    try:
        yield DistributedContext(rank, world_size)
    finally:
        distributed.destroy_process_group()
