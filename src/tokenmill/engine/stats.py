"""The engine's gauges, and its counts since it started."""

from dataclasses import dataclass


@dataclass(slots=True)
class EngineStats:
    num_waiting: int = 0
    num_running: int = 0
    num_pages: int = 0
    num_pages_in_use: int = 0
    """Held by requests. Pages that only the prefix cache keeps are given up on demand."""
    num_window_pages_in_use: int = 0
    num_states_in_use: int = 0
    num_adapter_slots_in_use: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of `prompt_tokens` that came from the prefix cache."""
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
