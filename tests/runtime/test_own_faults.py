"""A bug of ours ends its prediction with a code, and quotes nothing that the caller sent."""

import pytest

from tests.support.waiting import wait_until
from tokenmill import RequestError


@pytest.mark.parametrize(
    "place", ["processing.processor.check_combinations", "output.processor.OutputProcessor._read"]
)
def test_a_fault_gets_a_code_and_cancels_the_generation(tiny, monkeypatch, place):
    words = "private words"
    monkeypatch.setattr(f"tokenmill.{place}", lambda *_: {}[words])
    before = tiny._service.generator.engine.stats().output_tokens
    with pytest.raises(RequestError, match="E2000") as caught:
        next(tiny.stream(prompt=words, min_tokens=60_000, max_tokens=60_000))
    assert words not in str(caught.value)
    wait_until(lambda: not tiny._service.generator.engine.stats().num_running, "the cancel", 30)
    assert tiny._service.generator.engine.stats().output_tokens - before < 60_000
