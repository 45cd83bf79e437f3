"""Models and MTP heads named hf:owner/repo[:quant], through the Hugging Face cache."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ..support.errors import ArgumentError, ModelFileError, StrataError
from ..support.files import remove_if_abandoned
from .names import heads_among, is_head, models_among, preferring_shared, shard_names, with_quantization

_log = logging.getLogger(__name__)
_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?::(.+))?")
_HEAD_QUANTIZATION = "Q8_0"  # unless one is named; a head changes only the speed, so a default is safe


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


def _choose_model(name: str, files: list[str]) -> str:
    repo, quantization = _parse(name)
    models = models_among(file for file in files if not is_head(file))
    if not models and heads_among(files):
        raise ModelFileError(
            f"{name} has MTP heads but no model; name the model's repository, and this one as the draft"
        )
    if not models:
        raise ModelFileError(f"{name} has no GGUF file; make one with `strata-triton convert hf:{repo} OUT.gguf`")
    chosen = with_quantization(models, quantization) if quantization else models
    if len(chosen) != 1:
        cause = "matches several models" if chosen else "matches no model"
        raise ModelFileError(f"{name} {cause}; write hf:{repo}:QUANT to pick one of {', '.join(chosen or models)}")
    return chosen[0]


def _choose_head(name: str, files: list[str]) -> str:
    """A file without the prefix may be a whole model, so it is taken only if it is named in full."""
    repo, wanted = _parse(name)
    if wanted in files and wanted.lower().endswith(".gguf"):
        return wanted
    if not (heads := heads_among(files)):
        raise ModelFileError(
            f"{name} has no MTP head, a GGUF whose name starts with mtp-; use draft 'mtp' if the model holds its own, "
            f"or write hf:{repo}:FILE.gguf to take the head from another file"
        )
    chosen = with_quantization(heads, wanted) if wanted else with_quantization(heads, _HEAD_QUANTIZATION) or heads
    if len(chosen := preferring_shared(chosen)) != 1:
        cause = "matches several MTP heads" if chosen else "matches no MTP head"
        raise ModelFileError(
            f"{name} {cause}; write hf:{repo}:QUANT or hf:{repo}:FILE.gguf to pick one of {', '.join(chosen or heads)}"
        )
    return chosen[0]


def download_gguf(name: str, head: bool = False) -> Path:
    """Fetch all the shards of a model, or of an MTP `head`, and return the first."""
    repo, _ = _parse(name)
    with _reported(name):
        files, cached = _list_files(repo)
        shards = shard_names(_choose_head(name, files) if head else _choose_model(name, files))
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
