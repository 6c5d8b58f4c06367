"""Images in a step: rotary positions, and spans that may not be cut."""

import numpy as np
import pytest

from tests.engine.rig import STEM, Rig, image
from tests.support.generations import drain
from tokenmill.engine.request import EmbeddedSpan, Request
from tokenmill.errors import RequestError


def grid(start, height, width):
    positions = np.array([(0, y, x) for y in range(height) for x in range(width)], np.int32)
    return EmbeddedSpan(start, [1] * len(positions), b"grid", rotary_positions=positions)


@pytest.mark.parametrize("shape", [{}, {"max_tokens": 3}, {"async_scheduling": True}])
def test_text_after_an_image_goes_on_from_its_largest_rotary_position(shape):
    rig = Rig(**shape)
    plain = rig.add(Request((1, 2), 30))
    pictured = rig.add(Request(STEM[:14], 30, spans=(grid(2, 2, 3), grid(9, 2, 2))))
    rig.finish()
    first = [(2, 2, 2), (2, 2, 3), (2, 2, 4), (2, 3, 2), (2, 3, 3), (2, 3, 4)]
    second = [(6, 6, 6), (6, 6, 7), (6, 7, 6), (6, 7, 7)]
    text = [(each,) * 3 for each in range(64)]
    expected = {plain.id: text, pictured.id: [*text[:2], *first, text[5], *second, *text[8:]]}
    for batch in rig.model.batches:
        owners = np.repeat(batch.sequence_ids, np.diff(batch.row_starts))
        wanted = [expected[each][at] for each, at in zip(owners, batch.positions, strict=True)]
        if pictured.id in owners:
            assert list(map(tuple, batch.rotary_positions)) == wanted
        else:
            assert batch.rotary_positions is None


def test_an_image_that_fills_a_step_gets_one_while_others_stream():
    rig = Rig(speculation=False)
    stream = rig.add(Request((1,), 200))
    rig.step()
    pictured = rig.add(Request(STEM, 1, spans=(image(10, 32),)))
    rig.step(5)
    assert pictured.is_finished
    assert len(stream.tokens) == 1 + 6 - 1


def test_an_image_that_never_fits_in_memory_ends_its_request():
    rig = Rig()

    def fail(batch):
        if len(batch.token_ids) > 8:
            raise MemoryError

    rig.model.before_launch = fail
    pictured = rig.add(Request(STEM, 1, spans=(image(10, 20),)))
    rig.finish()
    with pytest.raises(RequestError, match="E2002"):
        drain(pictured.generation)


def test_what_could_not_be_in_one_step_is_refused(start):
    engine = start()
    with pytest.raises(RequestError, match=r"E1301.*33 tokens.*holds 32"):
        engine.submit(Request(STEM, 1, spans=(image(10, 33),)))
    with pytest.raises(RequestError, match=r"E1100.*prompt_logprobs"):
        engine.submit(Request(STEM, 1, prompt_logprobs=0, spans=(image(10, 3),)))
