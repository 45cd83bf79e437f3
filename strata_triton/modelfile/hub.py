"""Models and MTP heads named hf:owner/repo[:quant], through the Hugging Face cache."""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..support.errors import ArgumentError, ModelFileError, StrataError
from ..support.files import remove_if_abandoned
from ..support.sizes import size_text
from .names import heads_among, is_head, models_among, preferring_shared, shard_names, tag_of, with_quantization

_log = logging.getLogger(__name__)
_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?::(.+))?")
_HEAD_QUANTIZATION = "Q8_0"  # unless one is named; a head changes only the speed, so a default is safe


class HubError(ModelFileError):
    """The hub cannot be reached, or refuses a repository."""


class HubFile(NamedTuple):
    """A file of a repository, as the hub and the cache describe it."""

    repo: str
    name: str
    size: int
    path: Path  # its place in the cache
    is_cached: bool
    commit: str | None = None  # None if the hub could not be asked


def is_hub_name(model: object) -> bool:
    return str(model).startswith("hf:")


def _parse(name: str) -> tuple[str, str | None]:
    if not (match := _NAME.fullmatch(name)):
        raise ArgumentError(f"{name!r} is not of the form hf:owner/repo or hf:owner/repo:quant")
    return match[1], match[2]


@contextlib.contextmanager
def _reported(repo: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except StrataError:
        raise
    except errors.GatedRepoError as error:
        raise HubError(
            f"hf:{repo} is gated; ask for access at {constants.ENDPOINT}/{repo}, "
            "and then log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(
            f"hf:{repo} does not exist, or is private; check the name, or log in with `hf auth login`"
        ) from error
    except Exception as error:  # the hub's HTTP library, and so its error types, differ between releases
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise HubError(
            f"cannot download hf:{repo}: {cause.rstrip('.')}; check the name, the network and the free disk space"
        ) from error


def _cache_folder(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def cache_disk() -> Path:
    """Return the cache's folder, or the nearest one above it that exists."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE).absolute()
    return next(path for path in (folder, *folder.parents) if path.exists())


def _remove_killed_downloads(repo: str) -> None:
    """The client never resumes an ETAG.RANDOM.incomplete, nor removes it. Older ones resume their ETAG.incomplete."""
    cached = _cache_folder(repo)
    for partial in cached.glob("blobs/*.*.incomplete"):
        remove_if_abandoned(partial, cached.parent / ".locks" / cached.name / f"{partial.name.rsplit('.', 2)[0]}.lock")


class Repository:
    """A repository's list of files. When the hub cannot be asked, it has those in the cache."""

    def __init__(self, name: str) -> None:
        """`name` is hf:owner/repo[:quant]."""
        import huggingface_hub

        repo, self._quantization = _parse(name)
        self.name, self._asked = repo, name
        self._snapshot: Path | None = None
        with _reported(repo):
            try:
                self.files = huggingface_hub.list_repo_files(repo)
            except Exception:
                if not self._list_cached():
                    raise
                _log.warning("the hub cannot be asked about %s, so the cached copy is used", repo)

    def _list_cached(self) -> bool:
        """Take the list from the cache, and return whether any download has finished."""
        cached = _cache_folder(self.name)
        if not (cached / "refs/main").is_file():
            return False
        self._snapshot = folder = cached / "snapshots" / (cached / "refs/main").read_text().strip()
        self.files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return bool(self.files)

    def describe(self, name: str) -> HubFile:
        import huggingface_hub

        with _reported(self.name):
            if self._snapshot:
                return HubFile(self.name, name, (self._snapshot / name).stat().st_size, self._snapshot / name, True)
            found = huggingface_hub.hf_hub_download(self.name, name, dry_run=True)
        if found.file_size is None:
            raise HubError(f"the hub gives no size for {name} of hf:{self.name}; check HF_ENDPOINT, or the proxy")
        return HubFile(self.name, name, found.file_size, Path(found.local_path), found.is_cached, found.commit_hash)

    def shards_of(self, model: str) -> list[HubFile]:
        names = shard_names(model)
        if missing := [name for name in names if name not in self.files]:
            where = "cache" if self._snapshot else "repository"
            raise ModelFileError(f"hf:{self.name}: missing shard {missing[0]} in the {where}")
        return list(map(self.describe, names))

    def models(self) -> dict[str, str]:
        """Return each model's first shard, by the hf: name that picks it."""
        models = _models_among(self.files)
        return {f"hf:{self.name}:{tag_of(model, models)}": model for model in models}

    @property
    def leaves_a_choice(self) -> bool:
        """Whether it has several models, and the name has no quantization."""
        return self._quantization is None and len(_models_among(self.files)) > 1

    def picked(self, head: bool = False) -> list[HubFile]:
        """Return all the shards of the model, or of the MTP `head`, that the name picks."""
        return self.shards_of((_choose_head if head else _choose_model)(self._asked, self.files))


def _models_among(files: list[str]) -> list[str]:
    return models_among(file for file in files if not is_head(file))


def _choose_model(name: str, files: list[str]) -> str:
    repo, quantization = _parse(name)
    models = _models_among(files)
    if not models and heads_among(files):
        raise ModelFileError(
            f"{name} has MTP heads but no model; name the model's repository, and this one as the draft"
        )
    if not models:
        raise ModelFileError(f"{name} has no GGUF file; make one with `strata-triton convert hf:{repo} OUT.gguf`")
    chosen = with_quantization(models, quantization) if quantization else models
    if len(chosen) != 1:
        cause = "matches several models" if chosen else "matches no model"
        tags = ", ".join(tag_of(model, models) for model in chosen or models)
        raise ModelFileError(
            f"{name} {cause}; write hf:{repo}:QUANT to pick one of {tags}. "
            f"`strata-triton plan hf:{repo}` says which suits this machine"
        )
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


def read_range(file: HubFile, start: int, end: int) -> bytes:
    """Fetch some bytes of a file."""
    from huggingface_hub import constants, get_session, hf_hub_url, utils

    url, data = hf_hub_url(file.repo, file.name, revision=file.commit), bytearray()
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    request = get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout)
    with _reported(file.repo), request as response:
        utils.hf_raise_for_status(response)
        first = start if response.status_code == 206 else 0  # a mirror may ignore the range, and send the whole file
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= end - first:
                return bytes(data[start - first : end - first])
        raise ConnectionError(f"{file.name} ends at byte {first + len(data)} of {file.size}")


def missing_space(files: Sequence[HubFile]) -> int:
    """Return by how many bytes the cache's disk is too small for those files that it lacks."""
    if not (needed := sum(file.size for file in files if not file.is_cached)):
        return 0
    # Those of a killed download will be removed, and those of a live one will not be fetched twice.
    partial = sum(path.stat().st_size for path in _cache_folder(files[0].repo).glob("blobs/*.incomplete"))
    return max(needed - partial - shutil.disk_usage(cache_disk()).free, 0)


def download(files: Sequence[HubFile]) -> list[Path]:
    """Fetch the files that the cache lacks, if its disk has room for them all."""
    import huggingface_hub

    repo, needed = files[0].repo, sum(file.size for file in files if not file.is_cached)
    with _reported(repo):
        _remove_killed_downloads(repo)
        if short := missing_space(files):
            raise ModelFileError(
                f"hf:{repo} needs {size_text(needed)} in {cache_disk()}, which is {size_text(short)} more than is "
                "free; make room, set HF_HUB_CACHE to a folder on another disk, or pick a smaller quantization"
            )
        if needed:
            _log.info("Downloading %s of hf:%s to %s", size_text(needed), repo, _cache_folder(repo).parent)
        paths = [Path(huggingface_hub.hf_hub_download(repo, file.name)) if file.commit else file.path for file in files]
        _remove_killed_downloads(repo)  # of a process that this one has waited for
    return paths


def download_checkpoint(name: str, suffixes: tuple[str, ...]) -> Path:
    """Fetch config.json and a checkpoint's other files of the given kinds, and return their folder."""
    repo, quantization = _parse(name)
    if quantization:
        raise ArgumentError(f"a checkpoint has no quantization to pick; write hf:{repo}")
    repository = Repository(name)
    if "config.json" not in repository.files:
        raise ModelFileError(f"{name} has no config.json; name the repository of the original checkpoint")
    wanted = [file for file in repository.files if "/" not in file and file.endswith(suffixes)]
    # Weights come last: offline, their lack shows that a download was cut short, and an optional file's would not.
    wanted.sort(key=lambda file: file.endswith(".safetensors"))
    return download(list(map(repository.describe, wanted)))[0].parent
