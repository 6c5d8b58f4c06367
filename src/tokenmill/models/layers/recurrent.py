"""What the mixers with a state for each sequence share, and the simplest of them."""

from collections.abc import Sequence

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import RecurrentSpec, ShortConvSpec
from tokenmill.models.loading.builder import Builder, Projection
from tokenmill.models.loading.sizes import LayerCache
from tokenmill.models.protocol import KVCacheSpec

LINEAR = "linear_attention"


class Recurrent:
    """`into` gives the rows that `spec` describes."""

    can_drop_rows = True

    def __init__(
        self, build: Builder, into: Projection, spec: RecurrentSpec, out: Projection
    ) -> None:
        self._into, self._recur, self.out = into, build.backend.recurrent(spec), out
        state = shape_of(spec).slot_size
        build.sizes.caches.append(LayerCache(KVCacheSpec.RECURRENT, state_numbers=state))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """From `[rows, hidden_size]` to this rank's values, which `out` takes."""
        return self._recur(self._into(x, step), step)


class ShortConv(Recurrent):
    """A convolution over a few tokens, between two gates. A rank holds some of its channels."""

    def __init__(self, build: Builder) -> None:
        size, has_bias = build.hidden_size, bool(build.config["conv_bias"])
        part = size, build.split(size, "channels")
        b, c, v = build.rows(["in_proj"], part, part, part)
        into = build.linear([v, b, c], has_bias)
        shape = size, build.config.size("conv_L_cache")
        spec = ShortConvSpec(*read_convolution(build, "conv", shape, part[1], has_bias))
        out = build.linear(build.columns("out_proj", *part), has_bias and build.shard.is_first)
        super().__init__(build, into, spec, out)


def read_convolution(
    build: Builder, module: str, shape: tuple[int, int], own: Sequence[int], has_bias: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The taps and bias of some channels of a convolution that is `[channels, kernel]`."""
    (size, kernel), channels = shape, list(own)
    taps = build.floats(f"{module}.weight", size, 1, kernel)[channels, 0].float()
    return taps, build.floats(f"{module}.bias", size)[channels].float() if has_bias else None
