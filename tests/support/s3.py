"""A real S3 store on loopback."""

import os
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.waiting import eventually
from tuneloop.launch.launchers import free_port


@contextmanager
def minio(folder):
    """Gives its port. It takes the tests' dummy credentials."""
    settings = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
    }
    port = free_port()

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster", trust_env=False).is_success

    command = ["minio", "server", folder / "data", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", folder]
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            eventually(is_ready)
            yield port
        finally:
            server.kill()
