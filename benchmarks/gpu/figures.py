"""The file of figures: a line of JSON for each, written as soon as it is known."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def append(path: Path, record: Record) -> None:
    # In one write, so that neither a kill nor another job's line can tear it.
    with path.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(record)}\n".encode())


def read(path: Path) -> dict[str, list[Record]]:
    """By job, the records of its last start."""
    by_job: dict[str, list[Record]] = {}
    for record in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        if "started_on" in record:
            by_job[record["job"]] = []
        by_job[record["job"]].append(record)
    return by_job


def find(records: list[Record], key: str, **about: Any) -> Any:
    """The first value of `key` among the records that agree with `about`."""
    matching = (each for each in records if key in each and about.items() <= each.items())
    return next((each[key] for each in matching), None)
