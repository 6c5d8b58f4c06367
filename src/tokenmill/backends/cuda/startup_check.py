"""The start-up check: once the weights are in, the kernels must prove right on this very card."""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tokenmill.backends.cuda import trials
from tokenmill.backends.cuda.backend import CudaBackend, no_room_for
from tokenmill.backends.cuda.card import Sizes
from tokenmill.backends.cuda.choices import Choices
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.graph_runner import GraphRunner
from tokenmill.backends.cuda.layer_checks import LayerChecks, WrongResultError
from tokenmill.backends.cuda.precompile import Precompiler, Size, building, start_builds
from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import BackendOptions, Forward
from tokenmill.backends.selfcheck import SelfCheck
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.weights.weight import Quantization

logger = logging.getLogger(__name__)

_CHECK_TOKENS = 160
"""Enough for a step to reach every kind of bucket and tile, in few graphs."""
_FEW_ROWS = (4, 4)

_Check = Callable[[], None]


class CheckedBackend(CudaBackend):
    def __init__(
        self,
        device: Device,
        spare: Device,
        options: BackendOptions,
        sizes: Sizes,
        quantize: Quantization | None,
    ) -> None:
        """`spare` is another stream of the card, so that the check's graphs share nothing."""
        self._spare, spare.choices = spare, device.choices
        self._num_threads = options.threads or available_threads()
        self._precompiler = Precompiler(device, sizes, self._num_threads)
        self._trials: dict[Hashable, trials.Trial] = {}
        super().__init__(device, options, sizes, self._note)
        self._self_check = made_up_model(spare, options, sizes, quantize, self._precompiler.add)

    def check(self, vocab_size: int) -> str | None:
        # Under tensor parallelism, the sampler's rows are wider than this rank's output layer.
        self._note(trials.of_sampler(vocab_size, vocab_size))
        try:
            return self._find_fault()
        except Exception as error:
            cause = _cause_of(error)
            if isinstance(cause, DeviceLostError):
                raise DeviceLostError(
                    f"{cause} This happened in the cuda back end's start-up check. "
                    "Start again with TOKENMILL_BACKEND=reference."
                ) from error
            if isinstance(cause, MemoryError):
                raise no_room_for("the start-up check") from error
            logger.warning("The cuda back end's start-up check failed.", exc_info=True)
            return (
                f"The cuda back end failed its start-up check with {type(cause).__name__}: {cause} "
                "It needs Triton, a C compiler and Python's headers."
            )

    def close(self) -> None:
        # A kernel that did not build is reported by `check`, or by its first launch.
        with suppress(Exception):
            self._precompiler.finish()
        self._trials.clear()
        super().close()

    def _prepare(self, forward: Forward, context_length: int) -> GraphRunner:
        """Sums and gates have no weights, so only the forward pass shows their builds."""
        runner = super()._prepare(forward, context_length)
        # The graphs hold their candidates, so it is too late to drop one.
        checks = self._layer_checks(lambda key: [_FEW_ROWS])
        faults = [fault for each in checks if (fault := _fault_of(self._device.choices, *each))]
        self._trials.clear()
        if faults:
            raise SetupError(self._wrong_results(faults))
        return runner

    def _note(self, trial: trials.Trial) -> None:
        self._trials.setdefault(trial.key, trial)
        self._precompiler.add(trial)

    def _find_fault(self) -> str | None:
        steps = self._precompiler.finish()
        if faults := self._check_all(dict(steps)):
            # Triton's known wrong sums come from pipelining loops. Builds without that give the
            # same bits, and are far quicker than `reference`.
            self._device.pipelines = self._spare.pipelines = False
            self._device.choices.dropped.clear()
            if self._check_all(steps):
                return self._wrong_results(faults)
            logger.warning("Serving with slower, unpipelined kernels, since %s.", "; ".join(faults))
        logger.info("The cuda back end passed its start-up check.")
        return None

    def _check_all(self, steps: dict[Hashable, list[Size]]) -> list[str]:
        """Gives the faults that no other candidate mends."""
        device, choices = self._device, self._device.choices
        checks = [*self._layer_checks(steps.__getitem__), ("a made-up model", self._check_whole)]
        while True:
            num_dropped = len(choices.dropped)
            faults = [fault for each in checks if (fault := _drop_until_right(choices, *each))]
            if len(choices.dropped) == num_dropped:
                return faults
            # Layers that had passed may now take builds that nothing has checked.
            with device.active(), building(self._num_threads, ignore_errors=True):
                for key, trial in self._trials.items():
                    if isinstance(trial, trials.RowwiseTrial):
                        steps[key] = start_builds(device, self._sizes, trial)

    def _check_whole(self) -> None:
        if not (agreement := self._self_check.run()).holds:
            raise WrongResultError(f"is wrong: {agreement}")

    def _layer_checks(self, steps_of: Callable[[Hashable], list[Size]]) -> list[tuple[str, _Check]]:
        checks = LayerChecks(self._device, self._sizes, self._options.batch_invariant)

        def check(trial: trials.Trial) -> None:
            checks.run(trial, steps_of(trial.key))

        return [(trial.name, partial(check, trial)) for trial in self._trials.values()]

    def _wrong_results(self, faults: list[str]) -> str:
        return (
            f"The cuda back end gives wrong results on {self._device.card.name}: "
            f"{'; '.join(faults)}. TOKENMILL_BACKEND=reference serves without its kernels."
        )


def _drop_until_right(choices: Choices, name: str, check: _Check) -> str | None:
    """Gives the fault if no candidate is to blame, and then drops none."""
    before = choices.dropped
    first = fault = _fault_of(choices, name, check)
    while fault and (suspects := tuple(choices.replaceable)):
        dropped = choices.dropped
        # One alone if that is enough, and else all that the failed step chose.
        for blamed in dict.fromkeys([*((each,) for each in reversed(suspects)), suspects]):
            choices.dropped = dropped.union(blamed)
            if not (fault := _fault_of(choices, name, check)):
                break
    if fault:
        choices.dropped = before
        return first
    # Where several went together, some may have been right.
    added = sorted(choices.dropped - before, key=str)
    for each in added if len(added) > 1 else ():
        choices.dropped = choices.dropped - {each}
        if _fault_of(choices, name, check):
            choices.dropped = choices.dropped | {each}
    for operation, candidate in choices.dropped - before:
        logger.warning("Dropped `%s` for %s, since %s.", candidate, operation, first)
    return None


def _fault_of(choices: Choices, name: str, check: _Check) -> str | None:
    """Raises an error that no other candidate could mend."""
    choices.replaceable.clear()
    try:
        check()
    except WrongResultError as error:
        return f"{name} {error}"
    except Exception as error:
        cause = _cause_of(error)
        if not choices.replaceable or isinstance(cause, DeviceLostError | MemoryError):
            raise
        return f"{name} fails with {type(cause).__name__}: {cause}"
    return None


def _cause_of(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, SetupError) else error


def made_up_model(
    device: Device,
    options: BackendOptions,
    sizes: Sizes,
    quantize: Quantization | None,
    on_layer: Callable[[trials.Trial], None],
) -> SelfCheck:
    max_tokens = min(sizes.limits.max_tokens, _CHECK_TOKENS)
    shrunk = replace(
        sizes,
        limits=replace(sizes.limits, max_tokens=max_tokens),
        longest_decode=min(sizes.longest_decode, max_tokens // 2),
        spare_words=1 << 14,
    )
    backend = CudaBackend(device, options, shrunk, on_layer)
    return SelfCheck(backend, quantize, long_prompt=sizes.split_keys + 24)
