"""The files of `jkv generate --save-prompt-cache`: caches, with the model and the tokens in the metadata."""

import argparse
import contextlib
import dataclasses
import itertools
import operator
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jkv
from jkv.cache.trees import tree_of
from jkv.cli.common import say
from jkv.errors import KVCacheError

if TYPE_CHECKING:
    from jkv.models import Decoder
    from jkv.models.checkpoint import Checkpoint

# The end of a chat template differs from what a longer prompt has there, and is trimmed off.
ROLLBACK = 16


def save(options: argparse.Namespace, fingerprint: str, tokens: list[int], caches: list[jkv.KVCache]) -> None:
    metadata = {"model": options.model, "fingerprint": fingerprint, "preset": options.preset, "tokens": tokens}
    with contextlib.suppress(FileNotFoundError):
        options.save_prompt_cache.chmod(0o600)  # it spells out the prompt
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o077))
        jkv.save(options.save_prompt_cache, caches, metadata=metadata)
    say(f"saved {len(tokens)} tokens to {options.save_prompt_cache}")


def load(
    options: argparse.Namespace, checkpoint: "Checkpoint", model: "Decoder", tokens: list[int], capacity: int
) -> tuple[list[jkv.KVCache], int]:
    """The file's caches, cut to the prefix that they share with `tokens`, and that prefix's length."""
    path = options.prompt_cache
    caches, metadata = jkv.load(path, backend=options.backend)
    saved = metadata.get("tokens")
    is_flat = isinstance(caches, list) and all(isinstance(cache, jkv.KVCache) for cache in caches)
    if not is_flat or not isinstance(saved, list) or "fingerprint" not in metadata:
        raise KVCacheError(f"{path} records no model and tokens; make it with --save-prompt-cache", "metadata")
    _check_model(path, metadata, checkpoint)
    if options.preset not in (None, metadata.get("preset")):
        raise KVCacheError(f"{path} holds the preset {metadata.get('preset')!r:.20}, not {options.preset}", "preset")
    options.preset = metadata.get("preset")
    if len(caches) != len(model.layers) or any(cache.lengths.tolist() != [len(saved)] for cache in caches):
        raise KVCacheError(f"{path} does not hold the {len(saved)} tokens that it lists", "tokens")

    caches, shared = rewound(caches, saved, tokens)
    say(f"prompt cache: {shared} of {len(tokens)} tokens reused")
    return resized(model, caches, capacity, ROLLBACK), shared


def rewound(caches: list, held: list[int], tokens: list[int]) -> tuple[list, int]:
    """Caches that hold some tokens, cut to a prefix of others, and its length. The last is left for its logits."""
    shared = sum(itertools.takewhile(bool, map(operator.eq, held, tokens[:-1])))
    tree = tree_of(caches)
    try:  # the queries that a layer with a budget remembers may stay
        return tree.rebuilt(jkv.trim(list(tree.caches.values()), len(held) - shared)), shared
    except KVCacheError:
        say("the caches start afresh, since they no longer hold all of the prefix that they share with this prompt")
        return jkv.reset(caches, [True]), 0


def resized(model: "Decoder", caches: list[jkv.KVCache], capacity: int, rollback: int) -> list[jkv.KVCache]:
    retentions = (spec.retention for spec in model.cache_specs(capacity))
    specs = [dataclasses.replace(c.spec, retention=each, rollback=rollback) for c, each in zip(caches, retentions)]
    return list(map(jkv.convert, caches, specs))


def _check_model(path: Path, metadata: dict[str, Any], checkpoint: "Checkpoint") -> None:
    if metadata["fingerprint"] == checkpoint.fingerprint:
        return
    if metadata["fingerprint"] not in checkpoint.sampled_fingerprints():
        raise KVCacheError(f"{path} was made for another model, {metadata.get('model')!r:.100}", "model")
    say(f"prompt cache: {path} is from jkv 0.1.0, which recorded only a sample of the model's weights")
