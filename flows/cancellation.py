"""Ends a run that is cancelled from Prefect's UI or CLI, or whose scheduler is gone.

Prefect only marks a run as cancelling, and leaves it to a runner to end the process. A run that was started by hand has
none, and a scheduler's runner hears only of what is done on its own server.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import psutil
from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException, TerminationSignal
from prefect.states import Cancelled

from tuneloop.errors import RunError

POLL_SECONDS = 1.5
SCHEDULER = "TUNELOOP_SCHEDULER_PID"
MESSAGE = "The run was cancelled in Prefect. The same command goes on from where it stopped."


@contextmanager
def cancellable() -> Iterator[None]:
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    client, run = context.client, context.flow_run
    assert isinstance(client, SyncPrefectClient)
    over, cancelled = threading.Event(), threading.Event()

    def watch() -> None:
        while not over.wait(POLL_SECONDS):
            # A server that does not answer has cancelled nothing, and Prefect reports the outage itself.
            with suppress(httpx.HTTPError, PrefectException):
                state = client.read_flow_run(run.id).state
                if state and (state.is_cancelling() or state.is_cancelled()) and not over.is_set():
                    cancelled.set()
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    # Prefect turns SIGTERM into an exception only in the main thread.
    if (run.deployment_id is None or SCHEDULER in os.environ) and threading.current_thread() is threading.main_thread():
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except TerminationSignal:
        if not cancelled.is_set():
            raise
        raise RunError(MESSAGE) from None
    finally:
        over.set()


def mark_cancelled(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """A hook that takes a run from cancelling to cancelled, as a runner would."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run.id, Cancelled(), force=True)


def end_with_scheduler() -> None:
    """Or a tick would go on with no server, and hold up the next scheduler's. Its workers checkpoint as they end."""

    def watch(pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            scheduler = psutil.Process(pid)
            while scheduler.is_running() and scheduler.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        os._exit(1)

    if SCHEDULER in os.environ:
        threading.Thread(target=watch, args=[int(os.environ[SCHEDULER])], daemon=True).start()
