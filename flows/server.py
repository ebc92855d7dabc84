"""The Prefect server that flows report to."""

import logging
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, get_current_settings, temporary_settings

from tuneloop.console import redact
from tuneloop.errors import TransientError
from tuneloop.launch.launchers import free_port
from tuneloop.launch.tether import Tethered
from tuneloop.project import Project

log = logging.getLogger(__name__)

START_SECONDS = 180


@contextmanager
def session(project: Path | str = ".") -> Iterator[None]:
    """Run flows against the configured Prefect server, or else a temporary one that keeps its data in the project.

    On leaving, it waits until the server has been sent every record.
    """
    with ExitStack() as stack:
        if url := get_current_settings().api.url:
            if problem := _unhealthy():
                raise TransientError(redact(f"Prefect at {url} does not answer: {problem}. Check PREFECT_API_URL."))
        else:
            stack.enter_context(_temporary_server(Project.find(project)))
        stack.callback(APILogWorker.drain_all)
        stack.callback(EventsWorker.drain_all)
        yield


@contextmanager
def _temporary_server(project: Project) -> Iterator[None]:
    home = project.state / "prefect"
    home.mkdir(exist_ok=True)
    with ExitStack() as stack:
        # A server migrates its database as it starts, and two at once would collide.
        with project.lock("prefect"):
            port, log_file = free_port(), home / "server.log"
            log_file.unlink(missing_ok=True)
            server = Tethered(_command(port), _environment(home), log_file)
            stack.callback(server.stop)
            url = f"http://127.0.0.1:{port}/api"
            stack.enter_context(temporary_settings({PREFECT_API_URL: url, PREFECT_HOME: home}))
            deadline = time.monotonic() + START_SECONDS
            while not _listening(port):
                if server.wait(0.05) is not None or time.monotonic() > deadline:
                    raise TransientError(f"The Prefect server did not start. Its output is in {log_file}.")
        yield


def _command(port: int) -> list[str]:
    app = ["--factory", "prefect.server.api.server:create_app", "--lifespan=on", "--log-level=error"]
    return [sys.executable, "-m", "uvicorn", *app, "--host=127.0.0.1", f"--port={port}"]


def _environment(home: Path) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(home),
        "PREFECT_UI_ENABLED": "0",
        "PREFECT__SERVER_EPHEMERAL": "1",
        "PREFECT__SERVER_FINAL": "1",
    }


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _unhealthy() -> Exception | None:
    with get_client(sync_client=True) as client:
        return client.api_healthcheck()
