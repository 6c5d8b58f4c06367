"""What each replica asks Ray for, and how it loads the model on what it gets."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from tokenmill.hub.locate import choose_model, find_model
from tokenmill.runtime.logs import configure_logging
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings, read_settings

Resources = dict[str, float]
"""A machine's, by Ray's names."""


@dataclass(frozen=True, slots=True)
class Share:
    num_cpus: int
    num_gpus: int
    num_fitting: int
    """How many such replicas the machines have room for."""


def cluster_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def share_out(nodes: list[Resources], replicas: int, settings: Settings) -> Share:
    """Whole GPUs, since an engine takes all of a card's memory, and the most CPUs that fit."""
    has_gpus = any(node.get("GPU") for node in nodes)
    wants_gpus = settings.backend == "cuda" or (settings.backend != "cpu" and has_gpus)
    num_gpus = settings.tensor_parallel if wants_gpus else 0

    def with_cpus(num_cpus: int) -> Share:
        wanted = {"CPU": num_cpus} | ({"GPU": num_gpus} if num_gpus else {})
        counts = (min(node.get(name, 0) // n for name, n in wanted.items()) for node in nodes)
        return Share(num_cpus, num_gpus, int(sum(counts)))

    if settings.threads:
        return with_cpus(settings.threads)
    most = int(max(node.get("CPU", 0) for node in nodes))
    if num_gpus:
        # A card's neighbours are of use to others only if CPUs are left for them too.
        per_card = (node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))
        most = int(min(per_card, default=1)) * num_gpus
    shares = map(with_cpus, range(most, 1, -1))
    return next((share for share in shares if share.num_fitting >= replicas), with_cpus(1))


def settings_to_send(settings: Settings) -> dict[str, Any]:
    """Those that were set here. They win over the variables of a replica's own machine."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    # A replica runs in another directory. Any other name may exist on its machine alone.
    if settings.model is None or Path(settings.model).exists():
        given["model"] = str(choose_model(settings.model))
    return given


def load_replica(given: dict[str, Any]) -> tuple[Service, Settings]:
    """In a replica's process. Whoever calls it bounds the queue. Raises `SetupError`."""
    configure_logging(logging.WARNING)
    settings = read_settings(**given)
    settings = settings.model_copy(update={"threads": settings.threads or _own_threads()})
    return Service(find_model(settings.model), settings, max_queue=sys.maxsize), settings


def _own_threads() -> int:
    """Ray counts a core with two hardware threads twice, and the engine wants one on each."""
    from tokenmill.backends.machine import available_threads

    context = ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    num_cpus = context.get_assigned_resources().get("CPU", 1)
    return max(1, int(available_threads() * num_cpus / node["Resources"].get("CPU", 1)))
