"""The exchanges between ranks: NCCL on GPUs, gloo on CPUs."""

from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.nn import functional

from tokenmill.models.loading.shard import span
from tokenmill.models.parallel.messages import LOOPBACK, Assignment

_TIMEOUT = timedelta(hours=1)
"""Long enough for the slowest load. The server notices a dead rank by itself, at once."""


class DistributedPeers:
    """`add_up` and `join` may be captured in a CUDA graph, so they never wait for the device."""

    def __init__(self, assignment: Assignment, device: torch.device) -> None:
        self.rank = assignment.rank
        self.size = assignment.options.tensor_parallel
        self.num_exchanges = 0
        on_gpu = device.type == "cuda"
        # A ring adds three or more parts in an order that depends on a row's place in the batch.
        may_vary = on_gpu and not assignment.options.backend.batch_invariant
        self._adds_in_order = self.size > 2 and not may_vary
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            LOOPBACK,
            assignment.port,
            self.size,
            is_master=self.rank == 0,
            timeout=_TIMEOUT,
            master_listen_fd=assignment.listener_fd,
        )
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=_TIMEOUT,
            device_id=device if on_gpu else None,
        )

    def wait_for_all(self) -> None:
        distributed.barrier()

    def add_up(self, part: Tensor) -> Tensor:
        if not len(part):
            return part
        if self._adds_in_order:
            first, *others = self._gather(part)
            return sum(others, start=first)
        self.num_exchanges += 1
        total = part.contiguous()
        distributed.all_reduce(total)
        return total

    def join(self, part: Tensor, width: int) -> Tensor:
        if not len(part):
            return part.new_empty(0, width)
        widths = [len(span(width, rank, self.size)) for rank in range(self.size)]
        parts = self._gather(functional.pad(part, (0, max(widths) - part.shape[1])))
        return torch.cat([each[:, :own] for each, own in zip(parts, widths, strict=True)], dim=1)

    def _gather(self, part: Tensor) -> list[Tensor]:
        self.num_exchanges += 1
        parts = list(part.new_empty(self.size, *part.shape))
        distributed.all_gather(parts, part.contiguous())
        return parts
