"""The start-up check: once the weights are in, the kernels must prove right on this very card."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tokenmill.backends.cuda import trials
from tokenmill.backends.cuda.backend import CudaBackend, no_room_for
from tokenmill.backends.cuda.card import Sizes
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.graph_runner import GraphRunner
from tokenmill.backends.cuda.layer_checks import LayerChecks, WrongResultError
from tokenmill.backends.cuda.precompile import Precompiler, Size
from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import BackendOptions, Forward
from tokenmill.backends.selfcheck import SelfCheck
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.weights.weight import Quantization

logger = logging.getLogger(__name__)

_CHECK_TOKENS = 160
"""Enough for a step to reach every kind of bucket and tile, in few graphs."""
_FEW_ROWS = (4, 4)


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
        self._spare = spare
        self._precompiler = Precompiler(device, sizes, options.threads or available_threads())
        self._trials: dict[Hashable, trials.Trial] = {}
        super().__init__(device, options, sizes, self._note)
        self._self_check = made_up_model(spare, options, sizes, quantize, self._precompiler.add)

    def check(self, vocab_size: int) -> str | None:
        # Under tensor parallelism, the sampler's rows are wider than this rank's output layer.
        self._note(trials.of_sampler(vocab_size, vocab_size))
        try:
            return self._find_fault()
        except Exception as error:
            cause = error.__cause__ if isinstance(error, SetupError) else error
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
        faults = list(self._layer_faults(lambda key: [_FEW_ROWS]))
        self._trials.clear()
        if faults:
            raise SetupError(self._wrong_results(faults))
        return runner

    def _note(self, trial: trials.Trial) -> None:
        self._trials.setdefault(trial.key, trial)
        self._precompiler.add(trial)

    def _find_fault(self) -> str | None:
        steps = self._precompiler.finish()

        def find_faults() -> Iterator[str]:
            if not (agreement := self._self_check.run()).holds:
                yield str(agreement)
            yield from self._layer_faults(steps.__getitem__)

        if faults := list(find_faults()):
            # Triton's known wrong sums come from pipelining loops. Builds without that give the
            # same bits, and are far quicker than `reference`.
            self._device.pipelines = self._spare.pipelines = False
            if any(find_faults()):
                return self._wrong_results(faults)
            logger.warning("Serving with slower, unpipelined kernels, since %s.", "; ".join(faults))
        logger.info("The cuda back end passed its start-up check.")
        return None

    def _layer_faults(self, steps_of: Callable[[Hashable], Sequence[Size]]) -> Iterator[str]:
        checks = LayerChecks(self._device, self._sizes, self._options.batch_invariant)
        for key, trial in self._trials.items():
            try:
                checks.run(trial, steps_of(key))
            except WrongResultError as error:
                yield f"{trial.name} {error}"

    def _wrong_results(self, faults: list[str]) -> str:
        return (
            f"The cuda back end gives wrong results on {self._device.card.name}: "
            f"{'; '.join(faults)}. TOKENMILL_BACKEND=reference serves without its kernels."
        )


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
