"""What operators see of a running server: Prometheus metrics and a periodic stats line."""

import logging
import time
from collections.abc import Callable, Iterator
from threading import Event, Thread

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector

from tokenmill.engine.scheduler import EngineStats
from tokenmill.errors import Code

STATS_SECONDS = 10.0

# Prometheus name: the field of `EngineStats`, and its help text.
_GAUGES = {
    "requests_waiting": ("num_waiting", "Requests in the queue"),
    "requests_running": ("num_running", "Requests in the batch"),
    "kv_pages": ("num_pages", "Pages in the pool"),
    "kv_pages_in_use": ("num_pages_in_use", "Pages that requests hold"),
    "kv_window_pages_in_use": ("num_window_pages_in_use", "The same, of sliding windows"),
    "states_in_use": ("num_states_in_use", "Recurrent states that requests hold"),
    "lora_slots_in_use": ("num_adapter_slots_in_use", "Adapters that running requests use"),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens admitted"),
    "cached_tokens": ("cached_tokens", "Prompt tokens found in the prefix cache"),
    "output_tokens": ("output_tokens", "Tokens generated"),
    "preemptions": ("preemptions", "Times that a request gave up its pages"),
    "drafted_tokens": ("drafted_tokens", "Tokens guessed by speculation"),
    "accepted_tokens": ("accepted_tokens", "Guessed tokens that were right"),
}
_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

log = logging.getLogger(__name__)


class Telemetry(Collector):
    """The engine's figures are read when scraped, and cost it nothing."""

    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats = stats
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._outcomes = Counter(
            "tokenmill_predictions", "Predictions ended", ["outcome"], registry=registry
        )
        self._errors = Counter(
            "tokenmill_errors", "Predictions failed", ["code"], registry=registry
        )
        self._first_token = Histogram(
            "tokenmill_time_to_first_token_seconds",
            "From a prediction's start to its first token",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        # A series that is born at 1 hides that first event from rate().
        for code in Code:
            self._errors.labels(code)
        for outcome in ("canceled", "failed"):
            self._outcomes.labels(outcome)
        self._busy, self._closed = Event(), Event()
        self._thread = Thread(target=self._log_stats, name="tokenmill-stats", daemon=True)
        self._thread.start()

    def page(self) -> bytes:
        """The metrics, in Prometheus's text format."""
        return generate_latest(self._registry)

    def note_work(self) -> None:
        self._busy.set()

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, (field, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"tokenmill_{name}", text, getattr(stats, field))
        for name, (field, text) in _COUNTERS.items():
            yield CounterMetricFamily(f"tokenmill_{name}", text, getattr(stats, field))

    def count(self, outcome: str, code: Code | None, first_token_seconds: float | None) -> None:
        if code:
            self._errors.labels(code).inc()
        self._outcomes.labels(outcome).inc()
        if first_token_seconds is not None:
            self._first_token.observe(first_token_seconds)

    def close(self) -> None:
        self._closed.set()
        self._busy.set()
        self._thread.join()

    def _log_stats(self) -> None:
        """Logs one line every few seconds while there is work, and sleeps when there is none."""
        before = self._stats()
        while not self._closed.is_set() and self._busy.wait():
            started = time.monotonic()
            self._busy.clear()
            if self._closed.wait(STATS_SECONDS):
                return
            now = self._stats()
            if now.num_running or now.num_waiting:
                self._busy.set()
            log.info(_summarise(before, now, time.monotonic() - started))
            before = now


def _summarise(before: EngineStats, now: EngineStats, seconds: float) -> str:
    prompt_tokens = now.prompt_tokens - before.prompt_tokens
    hits = (now.cached_tokens - before.cached_tokens) / max(prompt_tokens, 1)
    return (
        f"running {now.num_running}, waiting {now.num_waiting}, "
        f"pool {now.num_pages_in_use / max(now.num_pages, 1):.0%}, "
        f"prompt {prompt_tokens / seconds:.0f} tokens/s ({hits:.0%} cached), "
        f"output {(now.output_tokens - before.output_tokens) / seconds:.0f} tokens/s, "
        f"preemptions {now.preemptions - before.preemptions}"
    )
