from tests.support.drafting import answers
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request


def test_a_draft_model_shares_the_card_with_a_model_that_is_scheduled_asynchronously(new_model):
    requests = [Request((4, 5, 6), 6, sampling=SamplingParams(1.0), seed=1)]
    (model, device), (draft, newest) = new_model(), new_model()
    device.runtime = newest.runtime  # Only the newest simulated card works.
    drafted, stats = answers(requests, model, draft)
    assert drafted == answers(requests, new_model()[0])[0]
    assert stats.accepted_tokens == stats.drafted_tokens >= 6
