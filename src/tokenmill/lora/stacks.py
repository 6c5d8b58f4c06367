"""What peft saves for all the experts of a layer at once: factors, or the weights themselves."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import count, starmap
from typing import NamedTuple

from tokenmill.lora.base import Base, Shape, common_name
from tokenmill.lora.changes import Change, Factors, Part
from tokenmill.lora.config import LoraConfig

STACK = re.compile(r".*\.experts(?:\.base_layer)*")
"""Each further parameter of a module's that is targeted wraps those before it."""
_STACKED = ("gate_up_proj", "up_proj", "down_proj")


class Stack(NamedTuple):
    name: str
    """The parameter's name in the model that was trained."""
    factors: Factors
    num_experts: int
    is_swapped: bool
    """Whether peft took its outputs for its inputs, as it mostly did before 0.19.1."""

    @property
    def rank(self) -> int:
        return self.factors.rank // self.num_experts

    def by_expert(self, scale: float) -> Iterator[tuple[str, Factors]]:
        """The experts lie one after another in A's rows, and take turns in B's columns."""
        parent, _, kind = common_name(self.name).rpartition(".")
        num_out, rank, size = self.factors.shape[0], self.rank, self.num_experts
        for index in range(size):
            a = self.factors.a.rows(range(index * rank, (index + 1) * rank))
            b = Part(self.factors.b.key, (num_out, rank), (rank * size, size), index)
            a, b = (b.transposed(), a.transposed()) if self.is_swapped else (a, b)
            yield f"{parent}.{index}.{kind}", Factors(a, b, scale=scale)


def whole_experts(change: Change, base: Base) -> Iterator[tuple[str, Change]]:
    """Gives whole stacks expert by expert, if the base stores just so many experts apart."""
    module = common_name(change.name)

    def is_apart(kind: str, part: Part) -> bool:
        if kind not in _STACKED or len(part.shape) != 3:
            return False
        last, beyond = (base.info(f"{module}.{part.shape[0] + at}.down_proj") for at in (-1, 0))
        return bool(last and not beyond)

    if change.token_rows or not all(starmap(is_apart, change.whole.items())):
        yield module, change
        return
    for kind, part in change.whole.items():
        size, num_out, num_in = part.shape
        for index in range(size):
            name = f"{change.name}.{index}.{kind}"
            own = Part(part.key, (num_out, num_in), (num_in, 1), index * num_out * num_in)
            yield common_name(name), Change(name, {"weight": own})


def find_stacks(found: dict[str, Factors], base: Base, config: LoraConfig) -> list[Stack]:
    """The file tells a stack's parameter and its orientation by shape alone.

    All of a file's stacks lie alike, so peft's version decides only if they fit either way.
    """

    @cache
    def experts(parent: str) -> tuple[int, dict[Shape, str]]:
        """Gives their number, and their parameters' names by shape."""
        module = common_name(parent)
        if not (down := base.slots.get(f"{module}.0.down_proj")):
            raise config.stranger("targets", parent)
        size = next(each for each in count() if f"{module}.{each}.down_proj" not in base.slots)
        if f"{module}.0.gate_proj" in base.slots:
            return size, {(2 * down[1], down[0]): "gate_up_proj", down: "down_proj"}
        return size, {down[::-1]: "up_proj", down: "down_proj"}

    def stack_of(name: str, is_swapped: bool) -> Stack | None:
        parent, factors = name.replace(".base_layer", ""), found[name]
        (size, kinds), (num_out, num_in), rank = experts(parent), factors.shape, factors.rank
        kind = kinds.get((num_in, num_out) if is_swapped else (num_out, num_in))
        is_plain = factors == Factors(factors.a, factors.b) and rank % size == 0
        fits = (factors.a.shape, factors.b.shape) == ((rank, num_in), (num_out, rank))
        is_known = is_plain and fits and kind and len(kinds) == 2
        return Stack(f"{parent}.{kind}", factors, size, is_swapped) if is_known else None

    if not found:
        return []
    is_old = config.swaps_stacks and not base.naming.interleaves_experts
    for is_swapped in (is_old, not is_old):
        if all(stacks := [stack_of(name, is_swapped) for name in found]):
            return [*filter(None, stacks)]
    name = next(name for name in found if not stack_of(name, is_old))
    size, kinds = experts(name.replace(".base_layer", ""))
    expected = f"factors for {size} experts of {' or '.join(str([*each]) for each in kinds)}"
    raise config.misfit(name, expected, found[name].described)
