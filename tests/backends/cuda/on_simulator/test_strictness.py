"""What the simulated card refuses in every other test, each shown on a planted fault."""

import pytest
import torch
import triton
import triton.language as tl

from tests.backends.cuda.support.simulated import interpreted_device


@triton.jit
def _faulty(x, FAULT: tl.constexpr):
    own = tl.program_id(0)
    if FAULT == "reads a neighbour":
        tl.store(x + own, tl.load(x + (own + 1) % 4))
    elif FAULT == "shares a place":
        tl.store(x + own // 2, own)
    elif FAULT == "reads a count":
        tl.atomic_add(x + 7, 1)
        tl.store(x + own, tl.load(x + 7))
    elif FAULT == "claims alignment":
        tl.store(x + tl.multiple_of(own * 2, 4), own)
    elif FAULT == "runs over":
        tl.store(x + own * 3, own)
    else:
        tl.store(x + own, tl.atomic_add(x + 7, 1))


def launch(device, fault):
    x = torch.zeros(8, dtype=torch.int32)
    with device.active():
        device.launch(_faulty, (4,), x, FAULT=fault)
        device.record_event()()
    return x[:4].tolist()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reads a neighbour", "reads what another writes"),
        ("shares a place", "write the same place"),
        ("reads a count", "reads what another writes"),
        ("claims alignment", "no multiple of 4"),
        ("runs over", "outside the kernel's tensors"),
    ],
)
def test_a_launch_fails_on(fault, message):
    with pytest.raises(Exception, match=message):
        launch(interpreted_device(), fault)


def test_a_result_that_depends_on_the_order_of_programs_differs_between_launches():
    device = interpreted_device()
    results = {tuple(launch(device, "takes a ticket")) for _ in range(6)}
    assert results == {(0, 1, 2, 3), (3, 2, 1, 0)}
