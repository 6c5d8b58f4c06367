"""A batch on Ray Data. Only this machine reads the input and writes the output."""

import asyncio
import logging
import pickle
import warnings
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset
from ray.exceptions import RayError

from tokenmill.entrypoints.batch.formats import Answer
from tokenmill.entrypoints.batch.input_file import InputFile, Line
from tokenmill.entrypoints.batch.runner import answer_line
from tokenmill.entrypoints.ray.cluster import joined_cluster, private_cluster
from tokenmill.entrypoints.ray.placement import (
    Share,
    cluster_nodes,
    load_replica,
    settings_to_send,
    share_out,
)
from tokenmill.errors import SetupError
from tokenmill.runtime.settings import Settings
from tokenmill.runtime.window import concurrency_of

_Row = dict[str, Any]
"""Its `group` is a pickled list of lines, or of their outcomes. Arrow would retype them."""

_GROUP_LINES = 16
# A group stays until its slowest line ends, so a replica holds far more lines than it runs.
_GROUPS_ON_CPUS = 32
_GROUPS_ON_GPUS = 128
# Without a limit, a line that kills its replica would do so for ever.
_RETRIES = 3
_START_SECONDS = 3600

log = logging.getLogger(__name__)


def answer_on_ray(
    source: InputFile, start: int, settings: Settings, replicas: int, address: str | None
) -> Generator[Answer, None, None]:
    """The answers in order, after the first `start` lines'. Raises `SetupError`."""
    given = settings_to_send(settings)
    address = None if address == "local" else address
    num_cpus = replicas * (settings.threads or 1)
    with joined_cluster(address) if address else private_cluster(num_cpus):
        share = share_out(cluster_nodes(), replicas, settings)
        if share.num_fitting < replicas:
            shortage = (
                f"There is room for {share.num_fitting} of {replicas} replicas, "
                f"with {share.num_gpus} GPUs and {share.num_cpus} CPUs for each."
            )
            if not address:
                raise SetupError(f"{shortage} Lower --replicas, or set TOKENMILL_BACKEND=cpu.")
            log.warning("%s Waiting for the cluster to grow.", shortage)
        try:
            for row in _pipeline(source, start, given, replicas, share).iter_rows():
                for outcome in pickle.loads(row["group"]):
                    if isinstance(outcome, SetupError):
                        raise outcome
                    yield outcome
        except RayError as error:
            raise SetupError(f"The job failed on Ray. {error}") from None


def _pipeline(
    source: InputFile, start: int, given: dict[str, Any], replicas: int, share: Share
) -> Dataset:
    _configure(DataContext.get_current())
    num_groups = _GROUPS_ON_GPUS if share.num_gpus else _GROUPS_ON_CPUS
    # Smaller in a short job, so that it is spread evenly too.
    size = max(1, min(_GROUP_LINES, (source.num_lines - start) // (8 * replicas)))

    def read_groups(_: _Row) -> Iterator[_Row]:
        lines = islice(source, start, None)
        while group := list(islice(lines, size)):
            yield {"group": pickle.dumps(group)}

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    groups = ray.data.from_items([0]).flat_map(read_groups, num_cpus=0, label_selector=here)
    return groups.map(
        BatchReplica,
        fn_constructor_args=[given, replicas],
        compute=ActorPoolStrategy(
            size=replicas,
            max_concurrent_calls_per_actor=num_groups,
            max_tasks_in_flight_per_actor=num_groups,
            enable_true_multi_threading=True,
        ),
        num_cpus=share.num_cpus,
        num_gpus=share.num_gpus,
        max_task_retries=_RETRIES,
    )


def _configure(context: DataContext) -> None:
    context.execution_options.preserve_order = True
    # A row is never split, so each group becomes a block, and so a task, of its own.
    context.target_max_block_size = 1
    # The executor collects blocks ten times a second, and by default finds two.
    context._max_num_blocks_in_streaming_gen_buffer = 256
    # Otherwise the first replica to load would take the whole of a short job.
    context.wait_for_min_actors_s = _START_SECONDS
    # Long answers on CPUs outlast any limit, and each engine has a watchdog.
    context.execution_no_progress_timeout_s = -1
    context.enable_progress_bars = context.print_on_execution_start = False
    # `max_task_retries` has no newer spelling yet.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    logging.getLogger("ray.data").setLevel(logging.ERROR)


class BatchReplica:
    """A `SetupError` goes back as an outcome: it keeps its turn, and Ray adds no traceback."""

    def __init__(self, given: dict[str, Any], replicas: int) -> None:
        self._error: SetupError | None = None
        try:
            self._service, _ = load_replica(given, replicas)
            self._places = asyncio.Semaphore(concurrency_of(self._service))
        except SetupError as error:
            self._error = SetupError(str(error))

    async def __call__(self, row: _Row) -> _Row:
        outcomes = await asyncio.gather(*map(self._answer, pickle.loads(row["group"])))
        return {"group": pickle.dumps(outcomes)}

    async def _answer(self, line: Line) -> Answer | SetupError:
        if self._error:
            return self._error
        try:
            async with self._places:
                return await answer_line(self._service, line)
        except SetupError as error:
            return error
