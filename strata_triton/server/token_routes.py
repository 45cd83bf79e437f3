"""/tokenize, /detokenize and the model's properties, with the fields of both llama-server and vLLM."""

from __future__ import annotations

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, Field

from .. import __version__
from ..api import Model
from ..options import Sampling
from .bodies import Fields, Items, checked, read, read_json
from .exchange import Ask
from .jobs import Jobs
from .openai_requests import ChatBody


class _Text(Fields):
    text: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True


class _Tokens(Fields):
    tokens: Items[int]


class TokenRoutes:
    def __init__(self, llm: Model, jobs: Jobs, defaults: Sampling, name: str) -> None:
        self._llm, self._jobs, self._defaults, self._name = llm, jobs, defaults, name

    async def tokenize(self, request: Request) -> JSONResponse:
        given = await read_json(request)
        if isinstance(given, dict) and "messages" in given:
            ids = await self._jobs.tokenize(checked(ChatBody, given).ask())
        else:
            body = checked(_Text, given)
            ids = await self._jobs.tokenize(Ask([body.text], {"parse_special": body.parse_special}, streams=False))
            adds_bos = "content" not in given if body.add_special is None else body.add_special  # as each server does
            is_written = body.parse_special and body.text.startswith(self._llm.template.tokens["bos_token"])
            if self._llm.tokenizer.with_bos([]) and not (adds_bos or is_written):
                ids = ids[1:]
        tokens = list(map(self._with_piece, ids)) if given.get("with_pieces") else ids
        return JSONResponse({"tokens": tokens, "count": len(ids), "max_model_len": self._llm.context})

    def _with_piece(self, token: int) -> dict[str, Any]:
        data = self._llm.tokenizer.bytes_of(token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    async def detokenize(self, request: Request) -> dict[str, str]:
        text = await self._jobs.detokenize((await read(request, _Tokens)).tokens)
        return {"content": text, "prompt": text}

    async def tokenizer_info(self) -> dict[str, Any]:
        template = self._llm.template
        return {name: text or None for name, text in template.tokens.items()} | {"chat_template": template.source}

    async def props(self) -> dict[str, Any]:
        llm, defaults = self._llm, self._defaults
        params = vars(llm.filters.overridden_by(defaults)).copy()
        params["repeat_penalty"] = params.pop("repetition_penalty")
        params |= {"presence_penalty": defaults.presence_penalty, "frequency_penalty": defaults.frequency_penalty}
        limits = {"seed": defaults.seed, "n_predict": defaults.max_tokens, "max_tokens": defaults.max_tokens}
        params |= {name: -1 if value is None else value for name, value in limits.items()} | {"stop": defaults.stop}
        return await self.tokenizer_info() | {
            "default_generation_settings": {"n_ctx": llm.context, "params": params},
            "total_slots": llm.parallel,
            "model_alias": self._name,
            "model_path": llm.path.name,  # its folder is none of a client's business
            "modalities": {"vision": False, "audio": False},
            "build_info": f"strata_triton {__version__}",
        }
