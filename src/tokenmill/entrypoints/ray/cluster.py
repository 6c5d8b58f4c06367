"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray._private import ray_constants
from ray._private.node import Node

from tokenmill.errors import SetupError

# Bounds how far Ray Data reads ahead. The default is 30% of the machine's memory.
_OBJECT_STORE_BYTES = 512 * 2**20


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    if "://" in address:
        raise SetupError(
            "The Ray address is a URL, and Ray Data does not run through one. "
            "Run this on a machine of the cluster, with the address auto or HOST:PORT."
        )
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"The Ray cluster at {address} cannot be joined. {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_cluster(num_cpus: int) -> Iterator[str]:
    """Gives its address. It listens on loopback alone, as any later one of this process will."""
    os.environ.update({"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
    # Ray has read that variable already. Left on, it listens on every interface.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # With the dashboard and usage statistics off, this process would still start, only to ask
    # the clouds' metadata services where it runs. No option turns that off.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        ray.init(
            "local",
            num_cpus=num_cpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
        yield ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()
