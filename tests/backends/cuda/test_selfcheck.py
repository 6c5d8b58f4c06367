"""The self-check must notice each kind of fault. They are planted in the reference back end."""

from dataclasses import replace

import numpy as np
import pytest

from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.selfcheck import DEFAULT_SAMPLING, SelfCheck
from tokenmill.weights.weight import Weight


def spoiled(method, spoil):
    """`spoil` changes the method's first argument."""
    backend = ReferenceBackend()
    sound = getattr(backend, method)
    setattr(backend, method, lambda first, *rest, **named: sound(spoil(first), *rest, **named))
    return backend


def with_spoiled_steps(spoil_batch=lambda batch: batch, spoil_sample=lambda sample: sample):
    backend = ReferenceBackend()
    compile_soundly = backend.compile

    def compile_(*arguments):
        launch = compile_soundly(*arguments)
        return lambda batch, samples: launch(spoil_batch(batch), list(map(spoil_sample, samples)))

    backend.compile = compile_
    return backend


def with_sampling(**changes):
    return with_spoiled_steps(
        spoil_sample=lambda sample: replace(sample, sampling=replace(sample.sampling, **changes))
    )


def ignoring_carried_tokens():
    backend = with_spoiled_steps(spoil_batch=lambda batch: replace(batch, carried=()))
    backend.limits = replace(backend.limits, async_scheduling=True)
    return backend


FAULTS = {
    "no window": lambda: spoiled("attention", lambda spec: replace(spec, window=None)),
    "no soft cap": lambda: spoiled("attention", lambda spec: replace(spec, soft_cap=None)),
    "no rotation": lambda: spoiled("attention", lambda spec: replace(spec, rotary=None)),
    "no key norm": lambda: spoiled("attention", lambda spec: replace(spec, key_norm=None)),
    "no norm bias": lambda: spoiled("norm", lambda weights: replace(weights, bias=None)),
    "not finite": lambda: spoiled("head", lambda weight: Weight(weight.values * np.nan)),
    "shared pages": lambda: with_spoiled_steps(
        lambda batch: replace(batch, page_table=batch.page_table // 2)
    ),
    "stale tokens": ignoring_carried_tokens,
    "always greedy": lambda: with_sampling(temperature=0.0),
    "no top_k": lambda: with_sampling(top_k=0),
    "no top_p": lambda: with_sampling(top_p=1.0),
    "wrong default sampling": lambda: with_spoiled_steps(
        spoil_sample=lambda sample: (
            replace(sample, sampling=replace(sample.sampling, top_p=0.5))
            if sample.sampling == DEFAULT_SAMPLING
            else sample
        )
    ),
    "no mask": lambda: with_spoiled_steps(
        spoil_sample=lambda sample: replace(sample, allowed=None)
    ),
    "no penalty": lambda: with_spoiled_steps(
        spoil_sample=lambda sample: replace(sample, history=None)
    ),
}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_sound_back_end_agrees(quantize, monkeypatch):
    assert SelfCheck(ReferenceBackend(), quantize).run().holds
    # The weights are whole int8 steps, so evening out the table's columns is all that rounds.
    monkeypatch.setattr(
        "tokenmill.backends.reference.rows.measure_columns", lambda table: (0.0, 1.0)
    )
    agreement = SelfCheck(ReferenceBackend(), quantize).run()
    assert agreement.holds and agreement.logprob_error < 1e-4


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_noticed(fault):
    assert not SelfCheck(FAULTS[fault](), long_prompt=90).run().holds
