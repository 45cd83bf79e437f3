"""The routes."""

from __future__ import annotations

import datetime
import functools
import logging
import re
import time
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api import Model
from ..options import Sampling
from ..support.errors import StrataError
from ..support.quoting import printable
from .anthropic_replies import MessageWriter
from .anthropic_requests import CountBody, MessagesBody
from .bodies import Body, read
from .guard import Guard
from .health import Health
from .jobs import Jobs
from .metrics import Metrics
from .monitor import Monitor
from .openai_replies import ChatWriter, TextWriter
from .openai_requests import ChatBody, TextBody
from .options import ServerOptions
from .page_files import PageFiles
from .refusals import RefusalError, refusal_of
from .replying import Reply
from .responses_replies import ResponseWriter
from .responses_requests import ResponsesBody
from .responses_store import ResponseStore
from .responses_tools import Toolset
from .token_routes import TokenRoutes
from .unobeyed import Unobeyed

_log = logging.getLogger(__name__)

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)

Kind = TypeVar("Kind", bound=Body)


class App:
    def __init__(self, llm: Model, defaults: Sampling, options: ServerOptions, is_local: bool) -> None:
        self._llm, self._defaults, self._metrics = llm, defaults, Metrics()
        self.name, self._started = options.alias or _ENDING.sub("", llm.path.name), int(time.time())
        self.jobs = jobs = Jobs(llm, defaults, options.max_queue, self._metrics)
        self._metrics.running.set_function(lambda: jobs.running)
        self._metrics.waiting.set_function(lambda: jobs.waiting)
        self._health, self._store, self._unobeyed = Health(llm, jobs), ResponseStore(), Unobeyed()
        tokens = TokenRoutes(llm, jobs, defaults, self.name)
        routes = FastAPI(openapi_url=None, redirect_slashes=False)
        page = PageFiles()
        for path in page.by_path:
            routes.api_route(path, methods=["GET", "HEAD"])(page.send)
        routes.get("/page/monitor")(Monitor(llm, jobs, defaults).show)
        routes.get("/health")(self._show_health)
        routes.get("/metrics")(self._show_metrics)
        routes.get("/v1/models")(self._models)
        routes.get("/v1/models/{name:path}")(self._model)
        routes.post("/v1/chat/completions")(self._chat)
        routes.post("/v1/completions")(self._complete)
        routes.post("/v1/responses")(self._respond)
        routes.get("/v1/responses/{name}")(self._stored_response)
        routes.delete("/v1/responses/{name}")(self._delete_response)
        routes.post("/v1/messages")(self._messages)
        routes.post("/v1/messages/count_tokens")(self._count_tokens)
        routes.post("/tokenize")(tokens.tokenize)
        routes.post("/detokenize")(tokens.detokenize)
        routes.get("/tokenizer_info")(tokens.tokenizer_info)
        routes.get("/props")(tokens.props)
        for kind in (RefusalError, StrataError, HTTPException, ClientDisconnect, Exception):
            routes.add_exception_handler(kind, _refuse)
        self._app: ASGIApp = Guard(routes, options, is_local, {"/health", *page.by_path})
        if options.origins:  # outside the guard, since a preflight carries no key
            methods = ["GET", "POST", "DELETE"]
            self._app = CORSMiddleware(self._app, options.origins, methods, ["*"], allow_private_network=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if (status := message.get("status", 0)) >= 400:
                self._metrics.note_refusal(status)
                reason = scope.get("refusal", "the client left" if status == 499 else "a preflight is not allowed")
                _log.info("[%d] %s %a: %s", status, scope["method"], scope["path"][:100], printable(reason[:500]))
            await send(message)

        await self._app(scope, receive, counting)

    async def _read(self, request: Request, kind: type[Kind]) -> Kind:
        body = await read(request, kind)
        self._unobeyed.note(body.model_extra or {})
        return body

    async def _show_health(self) -> dict[str, str]:
        await self._health.check()
        return {"status": "ok"}

    async def _show_metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> dict[str, Any]:
        ends = {"has_more": False, "first_id": self.name, "last_id": self.name}
        return {"object": "list", "data": [await self._model(self.name)], **ends}

    async def _model(self, name: str) -> dict[str, Any]:
        """With the fields of both protocols."""
        if name != self.name:
            raise RefusalError(404, f"there is no model {name[:200]!r}; this is {self.name!r}", code="model_not_found")
        created, context = datetime.datetime.fromtimestamp(self._started, datetime.timezone.utc), self._llm.context
        openai = {"object": "model", "created": self._started, "owned_by": "strata_triton", "max_model_len": context}
        anthropic = {"type": "model", "display_name": name, "created_at": created, "max_input_tokens": context}
        return {"id": name, **openai, **anthropic}

    async def _chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        ask = body.ask()
        writer = ChatWriter(self.name, self._llm.tokenizer, ask, body.stream_options.include_usage)
        return Reply(self.jobs, ask, writer, writer.progress)

    async def _complete(self, request: Request) -> Response:
        body = await self._read(request, TextBody)
        ask, with_usage = body.ask(self._defaults.max_tokens), body.stream_options.include_usage
        return Reply(self.jobs, ask, TextWriter(self.name, self._llm.tokenizer, ask, with_usage, body.echo))

    async def _respond(self, request: Request) -> Response:
        body = await self._read(request, ResponsesBody)
        conversation, toolset = body.items(self._store), Toolset(body.tools)
        keep = functools.partial(self._store.keep, conversation=conversation) if body.store else None
        writer = ResponseWriter(self.name, body.echoed(), toolset, "reasoning.encrypted_content" in body.include, keep)
        return Reply(self.jobs, body.ask(conversation, toolset), writer)

    async def _stored_response(self, name: str) -> dict[str, Any]:
        return self._store.response(name)

    async def _delete_response(self, name: str) -> dict[str, Any]:
        self._store.delete(name)
        return {"id": name, "object": "response", "deleted": True}

    async def _messages(self, request: Request) -> Response:
        return Reply(self.jobs, (await self._read(request, MessagesBody)).ask(), MessageWriter(self.name))

    async def _count_tokens(self, request: Request) -> dict[str, int]:
        return {"input_tokens": len(await self.jobs.tokenize((await read(request, CountBody)).ask()))}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        where = f"{request.method} {request.scope['path'][:200]}"
        remedy = "use POST /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages, or GET /v1/models"
        error = RefusalError(error.status_code, f"there is no {where}; {remedy}")
    elif isinstance(error, ClientDisconnect):
        error = RefusalError(499, "the client left")
    return refusal_of(error, has_started=False).response(request.scope)
