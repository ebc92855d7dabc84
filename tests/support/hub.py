"""As much of the Hugging Face Hub as it takes to serve one dataset, on loopback."""

import hashlib
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        request = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        files = {f"{split}.jsonl": "\n".join(map(json.dumps, rows)).encode() for split, rows in hub.splits.items()}
        files |= hub.files
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        api = f"/api/datasets/{hub.name}"
        if path.startswith(f"/datasets/{hub.name}/resolve/"):
            body = files.get(path.rpartition("/")[2])
        elif path.startswith(f"{api}/tree/"):
            body = listing if path.endswith(commit) else None
        elif path.startswith(f"{api}/paths-info/"):
            body = [entry for entry in listing if entry["path"] in request]
        elif path == api or path.startswith(f"{api}/revision/"):
            body = {"id": hub.name, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        else:
            body = None
        content = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        if span := body and self.headers.get("Range"):
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            content = content[start : end + 1]
            hub.ranges += 1
        self.send_response(404 if body is None else 206 if span else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if span and hub.drops(hub.ranges) else content)

    def log_message(self, *_):
        pass

    do_HEAD = do_POST = do_GET


@contextmanager
def serve_dataset(name, splits, files=None):
    """`hub.drops` says which requests for a range, by their number, lose their connection half way."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.name, hub.splits, hub.url = name, splits, f"http://127.0.0.1:{hub.server_port}"
        hub.files, hub.ranges, hub.drops = files or {}, 0, lambda number: False
        Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
