"""A line to a server on loopback, which can be cut."""

import socket
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread


@contextmanager
def faulty_line(port, after=2**30):
    """Gives a server whose every connection to `port` breaks once it has brought back that many bytes.

    While `down` is set, it brings back none. It drops whatever is sent beyond `allowed` bytes in all, and `garble` is
    applied to each piece that is sent.
    """

    class Relay(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as store:
                Thread(target=self.forward, args=[store], daemon=True).start()
                left = after
                while left and (data := store.recv(min(left, 2**16))) and not line.down:
                    self.request.sendall(data)
                    left -= len(data)
                line.cuts += not left

        def forward(self, store):
            with suppress(OSError):
                while data := self.request.recv(2**16):
                    line.sent += len(data)
                    if line.sent > line.allowed:
                        return store.shutdown(socket.SHUT_RDWR)
                    store.sendall(line.garble(data))
            return None

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as line:
        line.daemon_threads, line.cuts, line.url = True, 0, f"http://127.0.0.1:{line.server_address[1]}"
        line.down, line.sent, line.allowed, line.garble = False, 0, 2**60, lambda data: data
        Thread(target=line.serve_forever, daemon=True).start()
        yield line
        line.shutdown()
