"""One calling convention for transformers' causal models."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmill.backends.protocol import Eager

State = Mapping[str, Any]
"""What a model remembers of one sequence, under the keyword that takes it back."""

_STATE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


class Network:
    def __init__(self, module: Any, eager: Eager) -> None:
        self.module, self.eager = module, eager
        self._keywords = set(inspect.signature(module.forward).parameters)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.takes_positions = "position_ids" in self._keywords
        """Without `position_ids`, the model counts for itself."""

    @torch.no_grad()
    def run(
        self,
        token_ids: Sequence[int],
        start: int = 0,
        state: State | None = None,
        num_logits: int = 1,
        embeddings: Sequence[tuple[int, Tensor]] = (),
    ) -> tuple[Tensor, State]:
        """Continues a sequence at `start`, and gives the last `num_logits` rows of logits.

        A `state` of None asks for none to be kept. `embeddings` are (position, rows).
        """
        with self.eager.running():
            inputs: dict[str, Any] = self._inputs(token_ids, start, embeddings) | dict(state or {})
            if self.takes_positions:
                places = torch.arange(start, start + len(token_ids), device=self.device)
                inputs["position_ids"] = places[None]
            if "logits_to_keep" in self._keywords:
                inputs["logits_to_keep"] = num_logits
            output = self.module(**inputs, use_cache=state is not None, return_dict=True)
        kept = next(({key: output[key]} for key in _STATE_KEYWORDS if key in output), {})
        return output.logits[0, -num_logits:].float(), kept

    def _inputs(
        self, token_ids: Sequence[int], start: int, embeddings: Sequence[tuple[int, Tensor]]
    ) -> dict[str, Tensor]:
        ids = torch.tensor([token_ids], device=self.device)
        stop = start + len(token_ids)
        given = [(at, rows) for at, rows in embeddings if at < stop and at + len(rows) > start]
        if not given:
            return {"input_ids": ids}
        embedded = self.module.get_input_embeddings()(ids.clamp(min=0))
        for at, rows in given:
            first, last = max(at, start), min(at + len(rows), stop)
            embedded[0, first - start : last - start] = rows[first - at : last - at].to(embedded)
        return {"inputs_embeds": embedded}


def state_bytes(state: object, seen: set[int] | None = None) -> int:
    """The size of every tensor that can be reached from `state`."""
    seen = set() if seen is None else seen
    if id(state) in seen or callable(state):
        return 0
    seen.add(id(state))
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, list | tuple):
        return sum(state_bytes(part, seen) for part in state)
    parts = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
    return sum(state_bytes(part, seen) for part in parts.values())
