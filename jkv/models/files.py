"""The files of a model, from a folder or from the Hugging Face hub."""

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors, utils
from packaging.version import Version

from jkv.errors import KVCacheError, expect_type

Source = str | os.PathLike[str]
_SETTINGS = ("tokenizer_config.json", "generation_config.json", "config.json")
TOKENIZER_FILES = ("tokenizer.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json", *_SETTINGS)
_JSON_BYTES = 64 * 2**20
_TRANSFORMERS = "5.27.1"


def require_transformers() -> None:
    """The rest of jkv also installs beside an engine that pins an older one."""
    if Version(found := importlib.metadata.version("transformers")) < Version(_TRANSFORMERS):
        raise KVCacheError(
            f"reading a model's files needs transformers {_TRANSFORMERS} or later, and this is {found}; upgrade it, "
            "or use another environment if an engine pins it",
            "transformers",
        )


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns a library's failure into a `KVCacheError`. On a bad file, Hugging Face's raise errors of any type."""
    try:
        yield
    except (KVCacheError, MemoryError):
        raise
    except Exception as error:
        raise KVCacheError(f"{what}: {cause(error)}", "model") from error


def cause(error: BaseException) -> str:
    """An error's message on one short line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


class ModelFiles:
    """One revision of a model, which must have the file `first`.

    Fetching that file settles the revision, so the others cost no request once they are cached.
    """

    def __init__(self, source: Source, first: str) -> None:
        require_transformers()
        self.source, self.folder, self._first = source, _path(source), first
        self.revision: str | None = None
        self._on_hub = not os.path.isdir(self.folder)
        self.folder = self.require(first).parent
        if self._on_hub:
            self.revision = self.folder.name  # the hub's cache names a snapshot after its commit

    def find(self, name: str) -> Path | None:
        """A file, downloaded if need be. None means that the model has no such file, never that a request failed."""
        if self._on_hub:
            with refusing(f"{self.source} is no folder, and the hub did not give its {name}"):
                return self._download(os.fspath(self.source), name)
        path = self.folder / name
        if os.path.lexists(path) and not path.is_file():
            raise KVCacheError(f"{path} is a broken link, or no regular file", "model")
        return path if path.is_file() else None

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise KVCacheError(f"{self.source} has no {name}", "model")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """The content of a JSON file; empty if the model has no such file."""
        return read_json(path) if (path := self.find(name)) else {}

    def _download(self, repo: str, name: str) -> Path | None:
        if self.revision and _known_to_lack(repo, self.revision, name):
            return None
        try:
            return Path(hub.hf_hub_download(repo, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            reply = error.__cause__
            if not isinstance(reply, errors.HfHubHTTPError):
                raise
            if reply.response.status_code != 404 or not self.revision:
                raise reply from None
        # The cache does not record a mirror's plain 404. For offline runs, it can keep the list of files instead.
        with contextlib.suppress(OSError, errors.HfHubHTTPError), utils.disable_progress_bars():
            hub.snapshot_download(repo, revision=self.revision, allow_patterns=self._first)
        return None


def _known_to_lack(repo: str, revision: str, name: str) -> bool:
    """The hub's cache knows from an earlier 404, or from the model's list of files."""
    if hub.try_to_load_from_cache(repo, name, revision=revision) is hub._CACHED_NO_EXIST:
        return True
    try:
        return all(file.path != name for file in hub.get_cached_repo_tree(repo, revision=revision))
    except errors.CachedRepoTreeNotFoundError:
        return False


def _path(source: Source) -> Path:
    expect_type("model", source, str | os.PathLike, "a hub name or a path")
    return Path(os.path.expanduser(source))


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _JSON_BYTES:
        raise KVCacheError(f"{path} is larger than the limit of 64 MiB for a JSON file", "model")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise KVCacheError(f"{path} is not valid JSON: {error}", "model") from None
    if not isinstance(content, dict):
        raise KVCacheError(f"{path} must hold a JSON object", "model")
    return content


def read_config(source: Source) -> dict[str, Any]:
    """`source` may also be the config file itself."""
    path = _path(source)
    if path.suffix == ".json" and not path.exists():
        raise KVCacheError(f"there is no file {source}", "model")
    return read_json(path) if path.is_file() else ModelFiles(source, "config.json").json("config.json")
