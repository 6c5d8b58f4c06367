"""predict.py on a model whose steps fail now and then, after they have written to the cache."""

import itertools
import runpy

from tokenmill.engine.speculation.draft_policy import DraftPolicy
from tokenmill.entrypoints.cog.schema import predictor_file
from tokenmill.models.tuned import TunedModel

Predictor = runpy.run_path(str(predictor_file()))["Predictor"]

POISON_TOP_K = 13
launch, shared_steps, draft_steps = TunedModel.launch, itertools.count(1), itertools.count()


class InjectedError(Exception):
    pass


def faulty_launch(self, batch, samples):
    result = launch(self, batch, samples)
    if any(sample.sampling.top_k == POISON_TOP_K for sample in samples):
        raise InjectedError
    # No request is at fault here, so none may notice.
    if len(batch.sequence_ids) > 1 and (number := next(shared_steps)) % 101 == 0:
        raise MemoryError if number % 3 == 0 and len(batch.token_ids) > 64 else InjectedError
    return result


TunedModel.launch = faulty_launch
# Among tiny models a draft never pays, so the engine would soon make none.
DraftPolicy.may_draft = DraftPolicy.may_prefill = DraftPolicy.is_worth_a_row = lambda *_: True
DraftPolicy.is_worth_a_step = lambda *_: next(draft_steps) % 3 > 0
