"""The files of a model, from a folder or from the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from jkv.errors import KVCacheError

Source = str | os.PathLike[str]
_JSON_BYTES = 64 * 2**20


def find(source: Source, name: str) -> Path | None:
    """A model's file, downloaded if need be; None if the model has no such file."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(os.fspath(source), name))
    except errors.EntryNotFoundError as error:
        # Offline, a missing file and an unreachable hub look alike; a model always has a config.
        if name != "config.json":
            return None
        failure: Exception = error
    except (OSError, ValueError) as error:
        failure = error
    reason = " ".join(str(failure).split())[:200]
    raise KVCacheError(f"{source} is no folder, and the hub did not give its {name}: {reason}", "model")


def require(source: Source, name: str) -> Path:
    if (path := find(source, name)) is None:
        raise KVCacheError(f"{source} has no {name}", "model")
    return path


def read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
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
    path = Path(source).expanduser()
    if path.suffix == ".json" and not path.exists():
        raise KVCacheError(f"there is no file {source}", "model")
    return read_json(path if path.is_file() else require(source, "config.json"))
