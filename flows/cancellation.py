"""Lets a run that was started by hand be cancelled from Prefect's UI or CLI.

Prefect only marks such a run as cancelling, and leaves it to a runner to end the process. Only deployments have one.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException, TerminationSignal
from prefect.states import Cancelled

from tuneloop.errors import RunError

POLL_SECONDS = 1.5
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
    if run.deployment_id is None and threading.current_thread() is threading.main_thread():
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
