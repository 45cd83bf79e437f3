"""A small Hugging Face hub on loopback, with the repository some/model."""

import contextlib
import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from tests.support.processes import PATIENCE

_PIECE = 1 << 20


class Stall:
    """Once armed, the next download stops halfway until it is released."""

    def __init__(self):
        self.armed = False
        self.reached, self.asked_again, self.released = (threading.Event() for _ in range(3))


def _size(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.split("/", 5)[-1] if path.startswith(f"/{hub.repo}/resolve/") else None
        if path == f"/api/models/{hub.repo}/tree/main":
            listing = [{"type": "file", "path": n, "size": _size(data), "oid": "0"} for n, data in hub.files.items()]
            self._send(200, json.dumps(listing).encode())
        elif path.startswith("/storage/"):
            self._send_file(path.removeprefix("/storage/"))
        elif name not in hub.files:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound" if name else "RepoNotFound"})
        elif hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        elif self.command == "GET" and "Range" in self.headers:  # as the real one sends large files elsewhere
            self._send(302, b"", {"Location": f"/storage/{quote(name)}"})
        else:
            self._send_file(name)

    do_HEAD = do_GET

    def _start(self, status, size, headers):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": "a" * 40, "Content-Length": size} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status, body, headers=None):
        self._start(status, len(body), headers or {})
        self.wfile.write(body if self.command == "GET" else b"")

    def _send_file(self, name):
        hub, content = self.server, self.server.files[name]
        start, end = 0, (size := _size(content))
        headers = {"ETag": hashlib.sha256(bytes(content)).hexdigest()}
        if wanted := hub.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._start(206 if wanted else 200, end - start, headers)
        if hub.stall.reached.is_set():
            hub.stall.asked_again.set()
        if self.command == "HEAD":
            return
        stalls, hub.stall.armed = hub.stall.armed, False
        end = end // 2 if stalls else end
        file = content.open("rb") if isinstance(content, Path) else io.BytesIO(content)
        with file, contextlib.suppress(ConnectionError):
            file.seek(start)
            while piece := file.read(min(_PIECE, end - file.tell())):
                hub.sent += len(piece)
                self.wfile.write(piece)
        if stalls:
            hub.stall.reached.set()
            hub.stall.released.wait(PATIENCE)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """Its `files` are bytes or paths, by name. With a `token` the repository is gated."""

    def __init__(self, home, repo="some/model"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repo, self.files, self.stall, self.token, self.has_ranges, self.sent = repo, {}, Stall(), None, True, 0
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", home / "hub"
        self.environment = {
            "HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(self.cache), "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }  # fmt: skip

    def downloaded(self):
        return sorted(path.name for path in self.cache.glob("**/*.gguf"))


@contextlib.contextmanager
def running_hub(home, monkeypatch, **options):
    """The client of this process is pointed to it too. It has read the environment when it was imported."""
    from huggingface_hub import HfApi, constants

    with Hub(home, **options) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        values = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": False}
        values["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        values["HF_TOKEN_PATH"] = str(home / "token")
        for name, value in values.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.list_repo_files", HfApi(hub.url).list_repo_files)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        try:
            yield hub
        finally:
            hub.stall.released.set()
            hub.shutdown()
