"""A stand-in for `torch.cuda` that is as unforgiving as a card.

Work is put off until someone waits for it, so a buffer that is reused too early is read wrongly.
A graph replays the very calls that it recorded, so a Python value that it captured stays frozen.
The current device and stream belong to a thread.
"""

import threading
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered\nMany lines of advice."


class Runtime:
    def __init__(self, card):
        self.card = card
        self.free_bytes = card.total_bytes
        self.fault = None
        """What the next wait raises. Unless it is a lack of memory, so does every later call."""
        self.num_waits = 0
        self.graphs = []
        self.recording = None
        self.skips_set_up_kernels = False
        """Warm-up computes nothing that lasts, and is slow to interpret."""
        self._queue = deque()
        self._num_done = 0
        self._local = threading.local()

    @property
    def has_stream(self):
        return getattr(self._local, "stream", None) is not None

    def enqueue(self, work, is_kernel=False):
        assert self.has_stream, "work went to the thread's default stream"
        (self._queue if self.recording is None else self.recording).append((work, is_kernel))

    def _wait(self, count=None, skip_kernels=False):
        assert self.recording is None, "a wait ends a capture"
        self.num_waits += 1
        if fault := self.fault:
            self.fault = None if "out of memory" in str(fault) else fault
            raise fault
        while self._queue and (count is None or self._num_done < count):
            work, is_kernel = self._queue.popleft()
            self._num_done += 1
            if not (is_kernel and skip_kernels):
                work()

    @contextmanager
    def _holding(self, name, value):
        before = getattr(self._local, name, None)
        setattr(self._local, name, value)
        try:
            yield
        finally:
            setattr(self._local, name, before)

    # From here on, the names and parameters are those of `torch.cuda`.

    def get_device_properties(self, device):
        card = self.card
        return SimpleNamespace(
            name=card.name,
            major=card.capability // 10,
            minor=card.capability % 10,
            multi_processor_count=card.num_multiprocessors,
            shared_memory_per_block_optin=card.shared_bytes,
            total_memory=card.total_bytes,
        )

    def device(self, device):
        return self._holding("device", device)

    def stream(self, stream):
        assert getattr(self._local, "device", None) == stream.device_index
        return self._holding("stream", stream)

    def Stream(self, device, priority):
        def query():
            if self.fault:
                raise self.fault

        return SimpleNamespace(device_index=device, query=query)

    def Event(self, blocking):
        counts = []
        return SimpleNamespace(
            record=lambda stream: counts.append(self._num_done + len(self._queue)),
            synchronize=lambda: self._wait(counts[-1]),
        )

    def CUDAGraph(self):
        return _Graph(self)

    def graph_pool_handle(self):
        return object()

    def synchronize(self, device):
        self._wait(skip_kernels=self.skips_set_up_kernels)

    def empty_cache(self):
        assert self.recording is None, "freeing memory ends a capture"

    def mem_get_info(self, device):
        return self.free_bytes, self.card.total_bytes

    def allocate(self, num_bytes):
        """Not torch's. Counts what may last: a graph's temporaries share one pool."""
        if num_bytes > self.free_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate more.")
        self.free_bytes -= num_bytes

    def release(self, num_bytes):
        self.free_bytes += num_bytes


class _Graph:
    def __init__(self, runtime):
        self._runtime = runtime
        self._pool = None
        self.calls = None
        self.num_replays = 0

    def capture_begin(self, pool, capture_error_mode):
        assert self._runtime.has_stream, "the default stream cannot be captured"
        assert capture_error_mode == "thread_local"
        self._pool = pool
        self._runtime.recording = []

    def capture_end(self):
        self.calls, self._runtime.recording = self._runtime.recording, None
        self._runtime.graphs.append(self)

    def pool(self):
        return self._pool

    def replay(self):
        self.num_replays += 1
        for call in self.calls:
            self._runtime.enqueue(*call)

    def reset(self):
        self.calls = None
        self._runtime.graphs.remove(self)
