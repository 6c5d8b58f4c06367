"""How a tiny random model of each of transformers' causal families is served, and whether rightly.

Three requests run together on the engine, past every window. Each token's logprob is held against
a plain forward pass of transformers over the text before it. Exits non-zero if any is wrong.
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

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_families import VOCAB_SIZE, save_tiny_family
from tokenmill.backends.protocol import BackendOptions
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.errors import RequestError, SetupError
from tokenmill.models.fallback.model import BatchedModel
from tokenmill.models.loader import ModelOptions, load_model

_PROMPT_TOKENS = (5, 70, 38)
_OUTPUT_TOKENS = 6
_TOLERANCE = 1e-3
_SECONDS = 180


def _survey(family: str, folder: Path) -> tuple[str, str]:
    try:
        oracle = save_tiny_family(family, folder)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    try:
        model = load_model(folder, ModelOptions(BackendOptions("reference", threads=1)))
    except SetupError as error:
        return "refused", str(error)
    served, detail = "tuned", ""
    if isinstance(model, BatchedModel):
        served = "batched"
    elif model.info.backend == "transformers":
        served, detail = "single", model.info.description.partition("at a time because ")[2]
    engine = Engine(model, EngineOptions(kv_cache_tokens=1024))
    try:
        error = _largest_error(engine, oracle)
    except RequestError as failure:
        return "fails", f"{served}: {failure}"
    finally:
        engine.shutdown()
    return (served, detail) if error <= _TOLERANCE else ("WRONG", f"{served}, by {error:.2g}")


@torch.no_grad()
def _largest_error(engine: Engine, oracle: torch.nn.Module) -> float:
    # Sparse attention breaks ties between repeated tokens as it likes.
    generator = torch.Generator().manual_seed(0)
    prompts = [
        (8 + torch.randperm(VOCAB_SIZE - 40, generator=generator)[:length]).tolist()
        for length in _PROMPT_TOKENS
    ]
    requests = [Request(tuple(prompt), _OUTPUT_TOKENS, logprobs=0) for prompt in prompts]
    errors = []
    for prompt, generation in zip(prompts, [*map(engine.submit, requests)], strict=True):
        for token in (token for update in generation for token in update.tokens):
            logits = oracle(input_ids=torch.tensor([prompt]), use_cache=False).logits[0, -1]
            errors.append(logits.log_softmax(-1)[token.id] - token.logprob)
            prompt.append(token.id)
    return float(torch.stack(errors).abs().max())


def _child(family: str, folder: Path, results: Connection) -> None:
    results.send(_survey(family, folder))


def survey(family: str) -> tuple[str, str]:
    """In a process of its own, since some families change global state."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(family, Path(folder), theirs))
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
    families = parser.parse_args().families
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # The first model imports much that the rest would each import again.
    with tempfile.TemporaryDirectory() as folder:
        _survey("olmo", Path(folder))
    counts: Counter[str] = Counter()
    for family in families:
        outcome, detail = survey(family)
        counts[outcome] += 1
        print(f"| {family} | {outcome} | {' '.join(detail.split())[:140]} |", flush=True)
    totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"transformers {transformers.__version__}: {totals}")
    sys.exit(bool(counts["WRONG"] or counts["fails"]))


if __name__ == "__main__":
    main()
