from unittest.mock import patch

from tests.support.drafting import answers
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request
from tokenmill.engine.speculation.draft_proposer import DraftProposer


def test_the_card_has_its_next_draft_step_before_the_host_reads_a_drafted_token(new_model):
    requests = [Request((4, 5, 6), 8, sampling=SamplingParams(1.0), seed=1)]
    (model, device), (draft, newest) = new_model(), new_model()
    device.runtime = newest.runtime  # Only the newest simulated card works.
    read, has_work = DraftProposer._read, []

    def watched(*arguments):
        chances = read(*arguments)
        has_work.append(any(is_kernel for _, is_kernel in newest.runtime._queue))
        return chances

    with patch.object(DraftProposer, "_read", watched):
        drafted, stats = answers(requests, model, draft, again=False)
    assert has_work == [True] * 4 + [False]
    assert stats.accepted_tokens == stats.drafted_tokens == 5
    assert drafted == answers(requests, new_model()[0], again=False)[0]
