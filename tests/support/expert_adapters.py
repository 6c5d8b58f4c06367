"""Made-up adapters in the slots of a layer of experts."""

import torch

from tokenmill.backends.specs import LoraFactors, LoraSpec


def with_adapters(backend, layer, experts, router):
    """Slot 0 has every matrix, with one A for gate and up, and turns the router's logits around.

    Slot 1 has some matrices, in ranks that differ. Slot 2 has been emptied. All held larger ranks.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = [weight.shape for weight, _ in experts[0].matrices]

    def factors(shape, rank):
        a, b = (
            torch.randn(each, generator=generator) for each in ((rank, shape[1]), (shape[0], rank))
        )
        return LoraFactors(a / shape[1] ** 0.5, b / (4 * rank) ** 0.5) if rank else None

    spec = LoraSpec(tuple(shape[0] for shape in shapes), 3, 20)
    layer = backend.lora_experts(layer, LoraSpec((len(router),), 3, 20), spec)
    every, some = [], []
    for index in range(len(experts)):
        *into, down = (factors(shape, 8) for shape in shapes)
        every += [*(each._replace(a=into[0].a) for each in into), down]
        some += [factors(shape, (0, 3, 0, 17)[(index + n) % 4]) for n, shape in enumerate(shapes)]
    largest = layer.prepare([factors(shape, 20) for _ in experts for shape in shapes])
    for slot, prepared in enumerate([layer.prepare(every), layer.prepare(some), None]):
        layer.load(slot, largest)
        layer.load(slot, prepared)
    layer.router.load(0, layer.router.prepare([LoraFactors(router, -2 * torch.eye(len(router)))]))
    return layer
