"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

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
    """Gives its address. It listens on loopback alone, and ends with this process."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, variables))
        # Ray has read the variable already. Left on, it listens on every interface.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        # With the dashboard and usage statistics off, this process would still start, only to ask
        # the clouds' metadata services where it runs. No option turns that off.
        with patch.object(Node, "start_api_server"):
            ray.init(
                "local",
                num_cpus=num_cpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        yield ray.get_runtime_context().gcs_address
