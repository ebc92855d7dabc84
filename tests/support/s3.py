"""A real S3 store on loopback, and a line to it that can be cut."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread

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


@contextmanager
def faulty_line(port, after):
    """Gives a server whose every connection to `port` breaks once it has brought back that many bytes."""

    class Relay(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as store:
                Thread(target=self.forward, args=[store], daemon=True).start()
                left = after
                while left and (data := store.recv(left)):
                    self.request.sendall(data)
                    left -= len(data)
                line.cuts += not left

        def forward(self, store):
            with suppress(OSError):
                while data := self.request.recv(2**16):
                    store.sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as line:
        line.daemon_threads, line.cuts, line.url = True, 0, f"http://127.0.0.1:{line.server_address[1]}"
        Thread(target=line.serve_forever, daemon=True).start()
        yield line
        line.shutdown()
