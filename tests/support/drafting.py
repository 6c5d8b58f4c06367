"""A draft model that drafts whatever the clock says, so that a test always exercises it."""

import time
from contextlib import contextmanager
from unittest.mock import patch

from tests.support.generations import drain
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.speculation.draft_policy import DraftPolicy
from tokenmill.engine.speculation.ngram_proposer import NgramProposer


@contextmanager
def always_drafting():
    decisions = ("may_draft", "may_prefill", "is_worth_a_row", "is_worth_a_step")
    with (
        patch.multiple(DraftPolicy, **dict.fromkeys(decisions, lambda *_: True)),
        patch.object(DraftPolicy, "record_round"),
        patch.object(DraftPolicy, "mask_deadline", lambda _: time.perf_counter() + 30),
        patch.object(NgramProposer, "propose", lambda _, asked, *__: [[] for _ in asked]),
        patch.object(NgramProposer, "observe"),
    ):
        yield


def answers(requests, model, draft=None, drafter=None, again=True, **options):
    """The requests' outputs, asked together and then `again` in turn, and the engine's counts."""
    with always_drafting():
        engine = Engine(model, EngineOptions(**{"kv_cache_tokens": 1024} | options), draft, drafter)
        try:
            together = list(map(drain, engine.submit_all(requests)))
            in_turn = [drain(engine.submit(each)) for each in requests if again]
            return together + in_turn, engine.stats()
        finally:
            engine.shutdown()
