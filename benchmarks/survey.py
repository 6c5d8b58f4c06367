"""How a tiny random model of each of transformers' causal families is served, and whether rightly.

Three requests run together on the engine, past every window. Each token's logprob is held against
a plain forward pass of transformers over the text before it. Exits non-zero if any is wrong,
or if `inspect` would not have said how it is served.

`cpu` rounds its cache to float16. Sharp attention magnifies that, and a near tie between experts
or keys may flip. So there a family may also err by twice what such rounding does to transformers.
"""

import argparse
import logging
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_families import VOCAB_SIZE, save_tiny_family
from tokenmill.backends.protocol import BackendOptions
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.errors import RequestError, SetupError
from tokenmill.models.fallback.model import BatchedModel
from tokenmill.models.inspection import inspect_model
from tokenmill.models.loader import ModelOptions, load_model

_PROMPT_TOKENS = (5, 70, 38)
_OUTPUT_TOKENS = 6
_TOLERANCES = {"reference": 1e-3, "cpu": 1e-2}
_SECONDS = 180


def _survey(family: str, backend: Any, folder: Path) -> tuple[str, str]:
    try:
        oracle = save_tiny_family(family, folder)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    options = ModelOptions(BackendOptions(backend, threads=1))
    try:
        model = load_model(folder, options)
    except SetupError as error:
        return "refused", str(error)
    served, detail = "tuned", ""
    if isinstance(model, BatchedModel):
        served = "batched"
    elif model.info.backend == "transformers":
        served, detail = "single", model.info.description.partition("at a time because ")[2]
    engine = Engine(model, EngineOptions(kv_cache_tokens=1024))
    try:
        texts, found = _generate(engine)
    except RequestError as failure:
        return "fails", f"{served}: {failure}"
    finally:
        engine.shutdown()
    if served != "tuned" and (told := inspect_model(folder, options).served) != served:
        return "fails", f"inspect says {told}, but {detail}"
    expected = _logprobs(oracle, texts)
    allowed, worst = _TOLERANCES[backend], float((found - expected).abs().max())
    if backend == "cpu" and worst > allowed:
        drift = float((_under_rounding(oracle, texts) - expected).abs().max())
        allowed, detail = 2 * drift, f"by {worst:.2g}, and rounded transformers by {drift:.2g}"
    return (served, detail) if worst <= allowed else ("WRONG", f"{served}, {worst:.2g}; {detail}")


def _generate(engine: Engine) -> tuple[list[list[int]], Tensor]:
    """For each generated token, the text up to and with it, and its logprob."""
    # Sparse attention breaks ties between repeated tokens as it likes.
    generator = torch.Generator().manual_seed(0)
    prompts = [
        (8 + torch.randperm(VOCAB_SIZE - 40, generator=generator)[:length]).tolist()
        for length in _PROMPT_TOKENS
    ]
    requests = [Request(tuple(prompt), _OUTPUT_TOKENS, logprobs=0) for prompt in prompts]
    texts, logprobs = [], []
    for text, generation in zip(prompts, [*map(engine.submit, requests)], strict=True):
        for token in (token for update in generation for token in update.tokens):
            text.append(token.id)
            texts.append(text.copy())
            logprobs.append(token.logprob)
    return texts, torch.tensor(logprobs)


@torch.no_grad()
def _logprobs(oracle: torch.nn.Module, texts: list[list[int]]) -> Tensor:
    def last(text: list[int]) -> Any:
        logits = oracle(input_ids=torch.tensor([text[:-1]]), use_cache=False).logits[0, -1]
        return logits.log_softmax(-1)[text[-1]]

    return torch.stack([*map(last, texts)])


def _under_rounding(oracle: torch.nn.Module, texts: list[list[int]]) -> Tensor:
    """Changes each product by up to what float16 rounds away, in a few ways."""
    for layer in oracle.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(
                lambda layer, given, out: out * (1 + (torch.rand_like(out) - 0.5) * 2**-10)
            )
    return torch.stack([_logprobs(oracle, texts) for _ in range(4)])


def _child(family: str, backend: Any, folder: Path, results: Connection) -> None:
    results.send(_survey(family, backend, folder))


def survey(family: str, backend: Any) -> tuple[str, str]:
    """In a process of its own, since some families change global state."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(family, backend, Path(folder), theirs))
        child.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(_SECONDS) else ("fails", "it took too long")
        except EOFError:
            return "fails", "its process ended"
        finally:
            child.kill()
            child.join()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--backend", choices=list(_TOLERANCES), default="cpu")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # The first model imports much that the rest would each import again.
    with tempfile.TemporaryDirectory() as folder:
        _survey("olmo", given.backend, Path(folder))
    counts: Counter[str] = Counter()
    for family in given.families:
        outcome, detail = survey(family, given.backend)
        counts[outcome] += 1
        print(f"| {family} | {outcome} | {' '.join(detail.split())[:140]} |", flush=True)
    totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"transformers {transformers.__version__}: {totals}")
    sys.exit(bool(counts["WRONG"] or counts["fails"]))


if __name__ == "__main__":
    main()
