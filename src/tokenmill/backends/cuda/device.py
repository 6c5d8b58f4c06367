"""Every call into the CUDA runtime, so that a test can stand a simulated card in its place."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, cuda

from tokenmill.backends.cuda.card import Card
from tokenmill.backends.cuda.choices import Candidate, Choices
from tokenmill.errors import DeviceLostError


class Device:
    """One stream of one card, and the graphs captured on it."""

    pipelines = True
    """Whether kernels may overlap a loop's loads with its arithmetic."""
    _warmed: set[Hashable] | None = None

    def __init__(self, index: int) -> None:
        facts: Any = cuda.get_device_properties(index)
        self.card = Card(
            name=facts.name,
            capability=10 * facts.major + facts.minor,
            num_multiprocessors=facts.multi_processor_count,
            shared_bytes=facts.shared_memory_per_block_optin,
            total_bytes=facts.total_memory,
        )
        self.where = torch.device("cuda", index)
        self.choices = Choices()
        self._index = index
        # -1 is high priority, so that steps do not queue behind the vision encoder's kernels.
        self._stream = cuda.Stream(index, priority=-1)
        self._graphs: list[cuda.CUDAGraph] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds all work: the current device and stream belong to the calling thread.

        Gives CUDA's errors the types that the protocol promises.
        """
        try:
            # In this order, leaving the stream makes no context on a card that is not ours.
            with cuda.device(self._index), cuda.stream(self._stream):
                yield
        except RuntimeError as error:
            if self._is_lost():
                raise DeviceLostError(f"The CUDA context is lost: {_first_line(error)}") from error
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise MemoryError(_first_line(error)) from error
            raise

    def choose(self, operation: str, num_rows: int, fits: Callable[[Candidate], bool]) -> Candidate:
        return self.choices.choose(self.card, operation, num_rows, fits)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.card.dtype, device=self.where)

    def upload(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Copies weights on the caller's stream, so `synchronize` must come before their use."""
        return self.empty(*tensor.shape, dtype=dtype).copy_(tensor.detach())

    def upload_if_given(
        self, tensor: Tensor | None, dtype: torch.dtype = torch.float32
    ) -> Tensor | None:
        return None if tensor is None else self.upload(tensor, dtype)

    def pinned(self, num_words: int) -> Tensor:
        """Any thread may pin. That makes a context on the current card, which must be ours."""
        with cuda.device(self._index):
            return torch.empty(num_words, dtype=torch.int32, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Returns at once. The host must leave both alone until a later event has passed."""
        target.copy_(source, non_blocking=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
        kernel[grid](*arguments, **(settings if self.pipelines else settings | {"num_stages": 1}))

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Multiplies with cuBLAS. Only a result of the inputs' type can take a bias."""
        if bias is not None:
            torch.addmm(bias, x, weight.T, out=out)
        elif out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)

    def scaled_matmul(
        self,
        out: Tensor,
        x: Tensor,
        x_scales: Tensor,
        weight: Tensor,
        scales: Tensor,
        bias: Tensor | None,
    ) -> None:
        """Multiplies in FP8, with a column of scales for `x` and a row of them for the weight."""
        torch._scaled_mm(x, weight.T, x_scales, scales, bias, out_dtype=out.dtype, out=out)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Surrounds steps that only load kernels, and whose results nobody reads."""
        self._warmed = set()
        try:
            yield
        finally:
            self._warmed = None

    def may_skip(self, work: Hashable) -> bool:
        """Whether this warm-up has done the like before."""
        if self._warmed is None:
            return False
        is_repeat = work in self._warmed
        self._warmed.add(work)
        return is_repeat

    def exchange(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return exchange(x.contiguous()).contiguous()

    def record_event(self) -> Callable[[], None]:
        """Gives a function that sleeps, without the GIL, until the work queued so far is done."""
        event = cuda.Event(blocking=True)
        event.record(self._stream)
        return event.synchronize

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Gives a function that replays `work`, which must have run once before.

        All graphs share one pool of memory. What `work` allocates is good only for a graph that
        is captured while it is held, and replayed straight after this one.
        """
        graph = cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else cuda.graph_pool_handle()
        # A collection could free some other CUDA object on this thread, which ends a capture.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # The default mode would fail the calls of other threads, such as NCCL's watchdog.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        self._graphs.append(graph)
        return graph.replay

    def drop_graphs(self) -> None:
        """All or none: freeing one graph may free the cuBLAS workspace of the stream's others."""
        while self._graphs:
            self._graphs.pop().reset()

    def synchronize(self) -> None:
        """Waits for every stream of the card, and hands idle memory back to the driver."""
        cuda.synchronize(self._index)
        cuda.empty_cache()

    def free_bytes(self) -> int:
        # Not torch's count of idle memory: that includes the graphs' pool, which is spoken for.
        with self.active():
            self.synchronize()
            return cuda.mem_get_info(self._index)[0]

    def _is_lost(self) -> bool:
        """An error that ruins the context is repeated by every later call."""
        try:
            self._stream.query()
        except RuntimeError:
            return True
        return False


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
