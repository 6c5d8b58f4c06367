"""Embeddings beside other engines, against sentence-transformers, and beside a running chat.

python -m benchmarks.embeddings speed [--peers onnxruntime ...] [--bits 8]
python -m benchmarks.embeddings accuracy | sharing

`make peers` installs the other engines.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.embedding_peers import PEERS, Embed
from benchmarks.inputs import RESULTS, english
from benchmarks.timing import ratios, seconds_of, spread
from tokenmill import LLM
from tokenmill.backends.machine import available_threads
from tokenmill.hub.locate import find_model

EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TARGETS = dict.fromkeys(PEERS, 1.3) | {"sentence-transformers": 2.0}
LEAST_COSINE = 0.9995
QUERIES = [
    "How do I catch an exception and raise another?",
    "what is the difference between a class and an instance",
    "slicing a list",
    "Which numbers can be keys of a dictionary?",
    "format a float with two decimals",
]
_REST_SECONDS = 0.25
"""Longer than any engine's threads spin after their work."""


def passages(count: int) -> list[str]:
    """From Python's own manual: 5 to 130 words, of which the median has 50."""
    words = [word for word in english().split() if word.strip(".,").isalpha()]
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(50), 0.7, count), 5, 130).astype(int)
    starts = random.integers(len(words) - 130, size=count)
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def one_query(embed: Embed, repeats: int = 12) -> float:
    time.sleep(_REST_SECONDS)
    return statistics.median(seconds_of(partial(embed, [e])) for e in QUERIES * repeats)


def all_of(texts: list[str], embed: Embed) -> float:
    time.sleep(_REST_SECONDS)
    return seconds_of(partial(embed, texts))


def speed(options: argparse.Namespace) -> None:
    """Each peer runs at the setting that was quickest in short trials."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    folder, texts = find_model(options.model), passages(options.passages)
    ours = LLM(folder, quantize="int8" if options.bits == 8 else None).embed
    trial, expected = texts[:64], ours(texts[:64])
    workloads = {
        "one query": (partial(one_query, repeats=2), one_query, 5 * options.rounds),
        f"{len(texts)} passages": (partial(all_of, trial), partial(all_of, texts), options.rounds),
    }
    for peer in options.peers:
        variants = dict(PEERS[peer](options.model, folder, options.bits, available_threads()))
        for name, embed in variants.items():
            if cosines(embed(trial[:4]), expected[:4]).min() < 0.95:
                raise RuntimeError(f"{peer}, {name}, gives other vectors.")
        for workload, (try_out, measure, rounds) in workloads.items() if variants else ():
            times = {name: try_out(embed) for name, embed in variants.items()}
            for name in sorted(times, key=times.get)[:4] * 2:  # One trial is too noisy to choose.
                times[name] = min(times[name], try_out(variants[name]))
            best = min(times, key=times.get)
            lead, own = _compare(measure, variants[best], ours, rounds)
            verdict = "met" if statistics.median(lead) >= TARGETS[peer] else "MISSED"
            print(
                f"| {peer}, {best} | {workload} | {1000 * own:.1f} ms | {spread(lead)} | "
                f"{TARGETS[peer]} {verdict} |",
                flush=True,
            )


def _compare(measure, theirs: Embed, ours: Embed, rounds: int) -> tuple[list[float], float]:
    own: list[float] = []

    def timed(_: int) -> float:
        own.append(measure(ours))
        return own[-1]

    return ratios(lambda _: measure(theirs), timed, rounds), statistics.median(own)


def accuracy(options: argparse.Namespace) -> None:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    odd = ["", " ", "naïve 東京 🙂 [SEP] <pad> <mask>", " ".join(passages(20))]
    texts = [*QUERIES, *odd, *passages(min(options.passages, 40))]
    quantize = "int8" if options.bits == 8 else None
    for model in EMBEDDERS:
        with LLM(folder := find_model(model), quantize=quantize) as llm:
            ours = llm.embed(texts, truncate=True)
        theirs = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=4)
        least, scores = cosines(ours, theirs).min(), [e[:5] @ e[5:].T for e in (ours, theirs)]
        verdict = "met" if least >= LEAST_COSINE else "MISSED"
        print(f"| {model} | least cosine {least:.7f}, {verdict} | {_agreement(*scores)} |")
    with LLM(folder := find_model(RERANKER), quantize=quantize) as llm:
        ours = np.stack([llm.rerank(query, texts[5:], truncate=True) for query in QUERIES])
    pairs = [(query, text) for query in QUERIES for text in texts[5:]]
    theirs = CrossEncoder(str(folder), device="cpu").predict(pairs, batch_size=4)
    error = np.abs(ours - (theirs := theirs.reshape(ours.shape))).max()
    print(f"| {RERANKER} | scores within {error:.4f} | {_agreement(ours, theirs)} |")


def _agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    ranks = [np.argsort(-each, kind="stable")[:, :10] for each in (ours, theirs)]
    return f"{(ranks[0] == ranks[1]).all(1).sum()} of {len(ours)} queries have the same first ten"


def sharing(options: argparse.Namespace) -> None:
    from benchmarks.vision import stream_gaps_during  # It imports transformers.

    texts = passages(options.passages)
    with LLM(options.chat, extra_models=[options.model], speculation=False) as llm:
        job = partial(llm.embed, texts)
        print(f"The passages alone: {seconds_of(job):.2f} s")
        for name, action in {"alone": partial(time.sleep, 2), "beside them": job}.items():
            gaps, seconds = stream_gaps_during(llm._service, action)
            print(
                f"A stream {name} ({seconds:.2f} s): {len(gaps) / gaps.sum():.0f} tokens/s; "
                f"longest gap {1000 * gaps.max():.0f} ms"
            )
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(job)
            time.sleep(1)
            waits = [seconds_of(partial(llm.embed, query)) for query in QUERIES * 4]
            print(f"A query beside them: {spread([1000 * each for each in waits], '.0f')} ms")
            running.result()


def main() -> None:
    parts = {part.__name__: part for part in (speed, accuracy, sharing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=EMBEDDERS[0])
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--bits", type=int, choices=(16, 8), default=16)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
