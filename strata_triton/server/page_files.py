"""The files of the page at /. They hold no data, so they need no key."""

from __future__ import annotations

from importlib import resources
from pathlib import PurePosixPath

from fastapi import Request, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade could mix old scripts with new ones
}


class PageFiles:
    """They are read at the start, so no request names a file on the disk."""

    def __init__(self) -> None:
        self.by_path: dict[str, tuple[bytes, str]] = {}
        for file in (resources.files(__package__) / "page").iterdir():
            if kind := _TYPES.get(PurePosixPath(file.name).suffix):
                self.by_path["/" if file.name == "index.html" else f"/page/{file.name}"] = file.read_bytes(), kind

    async def send(self, request: Request) -> Response:
        content, kind = self.by_path[request.scope["path"]]
        return Response(content, headers=_HEADERS, media_type=kind)
