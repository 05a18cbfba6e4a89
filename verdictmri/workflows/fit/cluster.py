"""Spreading a job's sessions over the workers of a Dask cluster. They share the files, so only summaries travel."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from distributed import Client, Future, KilledWorker, get_worker
from distributed.comm import CommClosedError

from verdictmri.errors import InputError
from verdictmri.io.bids.scans import Session
from verdictmri.io.derivatives import DESCRIPTION
from verdictmri.runtime import allotted_cores, log
from verdictmri.version import __version__
from verdictmri.workflows.fit.job import Job, Summary

_ONE_VISIT = {"verdictmri-visit": 1}
_POLL_SECONDS, _PATIENCE_SECONDS = 0.05, 30


async def _make_room_for_one_visit(dask_worker: Any) -> None:
    """As a Dask resource, which holds whatever the worker's threads and however many jobs are running."""
    if not _ONE_VISIT.keys() & dask_worker.state.total_resources.keys():
        await dask_worker.set_resources(**_ONE_VISIT)


class _Client(Client):
    def __del__(self) -> None:
        """Closing is left to `with`. Dask's own method deadlocks if a failed client is collected as another starts."""


class _Attempt(NamedTuple):
    session: Session
    future: Future
    is_second: bool


def on_cluster(address: str, job: Job, sessions: Iterable[Session]) -> Iterator[Summary]:
    try:
        client = _Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"No Dask scheduler answers at {address}: {error}") from error
    with client:
        try:
            log.info("Connected to %s, which has %d workers so far", address, len(_workers(client)))
            yield from _dispatch(client, job, iter(sessions))
        except (CommClosedError, CancelledError, TimeoutError) as error:
            raise ConnectionError(f"The Dask scheduler at {address} was lost. Run this again to finish.") from error


def _workers(client: Client) -> list[str]:
    if client.status != "running":
        raise CommClosedError
    try:
        return list(client.sync(client.nthreads, callback_timeout=_PATIENCE_SECONDS))
    except OSError as error:
        raise CommClosedError from error


def _dispatch(client: Client, job: Job, sessions: Iterator[Session]) -> Iterator[Summary]:
    """A session goes to a named worker, and only when that is idle.

    So nothing waits behind a scan that kills its worker, and a worker that joins finds work. The session of a worker
    that dies is tried once more, after all the others.
    """
    running: dict[str, _Attempt] = {}
    retries: deque[Session] = deque()
    upcoming, known = next(sessions, None), set[str]()
    while upcoming or retries or running:
        workers = _workers(client)
        if new := [worker for worker in workers if worker not in known]:
            for worker, fault in client.run(_make_room_for_one_visit, workers=new, on_error="return").items():
                if fault and not isinstance(fault, OSError):  # that is a worker which has just died
                    raise InputError(f"The worker {worker} cannot run this job: {fault}")
                known.update([] if fault else [worker])
        for worker, attempt in list(running.items()):
            if worker in workers and not attempt.future.done():
                continue
            del running[worker]
            if summary := _collect(client, attempt.future, job) if worker in workers else None:
                yield summary
                continue
            attempt.future.cancel()
            if not attempt.is_second:
                retries.append(attempt.session)
                continue
            summary = Summary()
            summary.fail(attempt.session.name, "Both workers that took it died, most likely for lack of memory.")
            yield summary
        for worker in (worker for worker in workers if worker in known and worker not in running):
            if session := upcoming or (retries.popleft() if retries else None):
                future = client.submit(
                    _work, job, session, __version__, pure=False, workers=worker, resources=_ONE_VISIT
                )
                running[worker] = _Attempt(session, future, is_second=upcoming is None)
                upcoming = next(sessions, None)
        time.sleep(_POLL_SECONDS)


def _collect(client: Client, future: Future, job: Job) -> Summary | None:
    """None if the worker died."""
    try:
        summary, messages = client.sync(client.gather, future, callback_timeout=_PATIENCE_SECONDS)
    except (KilledWorker, TimeoutError):
        return None
    for message in messages:
        log.info("%s", message)
    if summary.fitted and not (job.out / DESCRIPTION).exists():
        raise InputError(f"{job.out}: what the workers wrote is not here. Give a folder that all machines share.")
    return summary


def _work(job: Job, session: Session, version: str) -> tuple[Summary, list[str]]:
    """Runs on a worker, with all its threads."""
    if version != __version__:
        raise InputError(f"A worker has verdictmri {__version__}. Install {version} there.")
    cores = job.options.nprocs or min(get_worker().state.nthreads, allotted_cores())
    log.setLevel(logging.INFO)
    log.addHandler(kept := BufferingHandler(10_000))
    try:
        summary = replace(job, options=replace(job.options, nprocs=cores))(session)
    finally:
        log.removeHandler(kept)
    return summary, [record.getMessage() for record in kept.buffer]
