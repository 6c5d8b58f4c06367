"""What each replica asks Ray for, and how it loads the model on what it gets."""

import logging
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import ray

from tokenmill.hub.locate import choose_model, find_model
from tokenmill.runtime.logs import configure_logging
from tokenmill.runtime.paths import absolute_paths, is_here
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings, read_settings

Resources = dict[str, float]
"""A machine's resources, by Ray's names."""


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
    """The settings that were set here. They win over the variables of a replica's machine."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    # A replica runs in another directory. Any other name may exist on its machine alone.
    is_elsewhere = settings.model and not is_here(settings.model)
    model = str(settings.model) if is_elsewhere else choose_model(settings.model)
    paths = absolute_paths(settings, model)
    if not settings.lora_dir.is_dir():
        del paths["lora_dir"]
    return given | paths | {"model": str(model)}


def load_replica(given: dict[str, Any], replicas: int) -> tuple[Service, Settings]:
    """In a replica's process. Whoever calls it bounds the queue. Raises `SetupError`."""
    from tokenmill.backends.machine import available_threads

    configure_logging(logging.WARNING)
    settings, cpu_share = read_settings(**given), _cpu_share()
    # Ray counts a core with two hardware threads twice, and the engine wants one on each.
    threads = settings.threads or max(1, int(available_threads() * cpu_share))
    settings = settings.model_copy(update={"threads": threads})
    # As many replicas as there is room for may be on this machine.
    memory_share = float(max(cpu_share, Fraction(1, replicas)))
    return Service(find_model(settings.model), settings, sys.maxsize, memory_share), settings


def _cpu_share() -> Fraction:
    """This replica's share of its machine's CPUs."""
    context = ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    num_cpus = context.get_assigned_resources().get("CPU", 1)
    return Fraction(num_cpus) / Fraction(node["Resources"].get("CPU", 1))
