"""Errors, as each protocol words them."""

from __future__ import annotations

import logging
from typing import Any

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import Scope

from ..support.errors import ArgumentError, ModelFileError, PromptTooLongError

_log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class RefusalError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.message = message.encode(errors="ignore").decode()  # it may quote text that has marks in it

    def body(self, for_anthropic: bool) -> dict[str, Any]:
        kind = (_ANTHROPIC_TYPES if for_anthropic else _OPENAI_TYPES).get(self.status, "invalid_request_error")
        if for_anthropic:
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> JSONResponse:
        scope["refusal"] = self.message  # for the log
        return JSONResponse(self.body(speaks_anthropic(scope)), self.status, _HEADERS.get(self.status))


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def refusal_of(error: Exception, has_started: bool) -> RefusalError:
    """Before the engine has started, a fault of the model's file is its template's, on these messages."""
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, PromptTooLongError):
        # Agents look for one of these two phrases, and then shorten their history.
        message = (
            f"prompt is too long: {error.count} tokens > {error.context} maximum. This model's maximum context length "
            f"is {error.context} tokens; shorten the prompt, or start the server with a larger --context"
        )
        return RefusalError(400, message, code="context_length_exceeded")
    if isinstance(error, ArgumentError) or (isinstance(error, ModelFileError) and not has_started):
        return RefusalError(400, str(error))
    _log.error("a request failed", exc_info=error)  # its message may name the server's files
    return RefusalError(500, f"the request failed with {type(error).__name__}; the server's log has the cause")
