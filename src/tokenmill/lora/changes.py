"""What an adapter changes of one module, as places in its file."""

from dataclasses import dataclass, field, replace
from typing import Self

from tokenmill.lora.base import Shape


@dataclass(frozen=True, slots=True)
class Part:
    """A tensor of the file, or a view of one."""

    key: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    """Only a view has them."""
    offset: int = 0

    def rows(self, rows: range) -> Self:
        """Takes these of a matrix's rows, or of a vector's entries."""
        step, *others = self.strides or (*self.shape[1:], 1)
        shape, strides = (len(rows), *self.shape[1:]), (step * rows.step, *others)
        return type(self)(self.key, shape, strides, self.offset + step * rows.start)

    def transposed(self) -> Self:
        return type(self)(self.key, self.shape[::-1], self.strides[::-1], self.offset)


@dataclass(frozen=True, slots=True)
class Factors:
    """A is `[rank, in]` and B `[out, rank]`, once `Fit` has checked them."""

    a: Part
    b: Part
    magnitudes: Part | None = None
    bias: Part | None = None
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return (*self.a.shape, 0)[0]

    @property
    def shape(self) -> Shape:
        return (*self.b.shape, 0)[0], (*self.a.shape, 0, 0)[1]

    @property
    def is_embedding(self) -> bool:
        return "lora_embedding_A" in self.a.key

    @property
    def described(self) -> str:
        return f"{list(self.a.shape[:4])} and {list(self.b.shape[:4])}"

    def rows(self, rows: range) -> "Factors":
        magnitudes, bias = (each and each.rows(rows) for each in (self.magnitudes, self.bias))
        return Factors(self.a, self.b.rows(rows), magnitudes, bias, self.scale)


@dataclass(frozen=True, slots=True)
class Change:
    """Whole tensors replace the base's, then tokens' rows do, and then the factors apply."""

    name: str
    """The module's name in the model that was trained."""
    whole: dict[str, Part] = field(default_factory=dict)
    """The tensors that were saved whole, by kind, such as `weight` or `bias`."""
    token_ids: tuple[int, ...] = ()
    token_rows: Part | None = None
    factors: Factors | None = None
    other_rows: tuple[int, ...] = ()
    """The rows in which a whole table is not the base's. `Fit` finds them."""

    def has_outputs(self, count: int) -> bool:
        """Whether each of its matrices and vectors, A aside, has so many rows."""
        own = (self.factors.b, self.factors.magnitudes, self.factors.bias) if self.factors else ()
        shapes = (part.shape for part in (*own, *self.whole.values()) if part)
        return not self.token_rows and all(e[:1] == (count,) and len(e) < 3 for e in shapes)

    def rows(self, rows: range) -> Self:
        whole = {kind: part.rows(rows) for kind, part in self.whole.items()}
        return replace(self, whole=whole, factors=self.factors and self.factors.rows(rows))
