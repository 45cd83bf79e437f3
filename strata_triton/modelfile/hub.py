"""Models named hf:owner/repo[:quant], through the Hugging Face cache."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ..support.errors import ArgumentError, ModelFileError, StrataError
from ..support.files import remove_if_abandoned
from .names import models_among, shard_names, with_quantization

_log = logging.getLogger(__name__)
_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?::(.+))?")


def is_hub_name(model: object) -> bool:
    return str(model).startswith("hf:")


def _parse(name: str) -> tuple[str, str | None]:
    if not (match := _NAME.fullmatch(name)):
        raise ArgumentError(f"{name!r} is not of the form hf:owner/repo or hf:owner/repo:quant")
    return match[1], match[2]


@contextlib.contextmanager
def _reported(name: str) -> Iterator[None]:
    try:
        yield
    except StrataError:
        raise
    except Exception as error:  # the hub's HTTP library, and so its error types, differ between releases
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise ModelFileError(
            f"cannot download {name}: {cause.rstrip('.')}; check the name, the network and the free disk space, "
            "and log in with `hf auth login` if the repository is private or gated"
        ) from error


def _cache_folder(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _remove_killed_downloads(repo: str) -> None:
    """The client never resumes an ETAG.RANDOM.incomplete, nor removes it. Older ones resume their ETAG.incomplete."""
    cached = _cache_folder(repo)
    for partial in cached.glob("blobs/*.*.incomplete"):
        remove_if_abandoned(partial, cached.parent / ".locks" / cached.name / f"{partial.name.rsplit('.', 2)[0]}.lock")


def _list_files(repo: str) -> tuple[list[str], Path | None]:
    """The repository's files. When the hub cannot be asked: those in the cache, and their folder."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repo), None
    except Exception:
        cached = _cache_folder(repo)
        if not (cached / "refs/main").is_file():
            raise
        folder = cached / "snapshots" / (cached / "refs/main").read_text().strip()
        if not (files := [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]):
            raise  # no download has finished
    _log.warning("the hub cannot be asked about %s, so the cached copy is used", repo)
    return files, folder


def _fetch(repo: str, files: list[str], cached: Path | None) -> list[Path]:
    import huggingface_hub

    _remove_killed_downloads(repo)
    paths = [cached / file if cached else Path(huggingface_hub.hf_hub_download(repo, file)) for file in files]
    _remove_killed_downloads(repo)  # of a process that this one has waited for
    return paths


def download_gguf(name: str) -> Path:
    """Fetch all the shards of a model, and return the first."""
    repo, quantization = _parse(name)
    with _reported(name):
        files, cached = _list_files(repo)
        models = models_among(files)
        if not models:
            raise ModelFileError(f"{name} has no GGUF file; make one with `strata-triton convert hf:{repo} OUT.gguf`")
        chosen = with_quantization(models, quantization) if quantization else models
        if len(chosen) != 1:
            cause = "matches several models" if chosen else "matches no model"
            raise ModelFileError(f"{name} {cause}; write hf:{repo}:QUANT to pick one of {', '.join(chosen or models)}")
        shards = shard_names(chosen[0])
        if missing := [shard for shard in shards if shard not in files]:
            raise ModelFileError(f"{name}: missing shard {missing[0]} in the {'cache' if cached else 'repository'}")
        return _fetch(repo, shards, cached)[0]


def download_checkpoint(name: str, suffixes: tuple[str, ...]) -> Path:
    """Fetch config.json and a checkpoint's other files of the given kinds, and return their folder."""
    repo, quantization = _parse(name)
    if quantization:
        raise ArgumentError(f"a checkpoint has no quantization to pick; write hf:{repo}")
    with _reported(name):
        files, cached = _list_files(repo)
        if "config.json" not in files:
            raise ModelFileError(f"{name} has no config.json; name the repository of the original checkpoint")
        wanted = [file for file in files if "/" not in file and file.endswith(suffixes)]
        # Weights come last: offline, their lack shows that a download was cut short, and an optional file's would not.
        return _fetch(repo, sorted(wanted, key=lambda file: file.endswith(".safetensors")), cached)[0].parent
