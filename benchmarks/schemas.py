"""The share of JSONSchemaBench's schemas that a request may carry.

python -m benchmarks.schemas FOLDER [--sample 500]

FOLDER is `data` in a clone of https://github.com/guidance-ai/jsonschemabench.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

from tests.processing.harness import processor_for
from tokenmill.errors import RequestError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    files = sorted(options.folder.rglob("*.json"))
    sample = random.Random(options.seed).sample(files, min(options.sample, len(files)))
    counts = Counter()
    for file in sample:
        inputs = {"prompt": "Hi", "json_schema": file.read_text(encoding="utf-8")}
        try:
            schemas = processor_for().validate(inputs).schemas
        except RequestError as error:
            counts["refused"] += 1
            print(f"{file.relative_to(options.folder)}: {error}", flush=True)
        else:
            counts["enforced in part" if schemas.unenforced else "enforced in full"] += 1
    print(f"Of {len(sample)} schemas out of {len(files)}:")
    for outcome, count in counts.most_common():
        print(f"| {outcome} | {count} | {count / len(sample):.1%} |")


if __name__ == "__main__":
    main()
