"""How far a cache format moves a model's predictions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from jkv.errors import KVCacheError
from jkv.fitting.fidelity import Fidelity, Reference, elements_of, empty_tree, summarize, token_scores
from jkv.models.decoder import Decoder, LayerCache
from jkv.models.dropping import Budgeted
from jkv.models.generation import hidden_chunks, logits_of

Progress = Callable[[int], object] | None

_FIRST_SCORED = 256


def evaluate(
    model: Decoder, texts: Any, caches: Mapping[str, Sequence[LayerCache]], *, progress: Progress = None
) -> dict[str, Fidelity]:
    """Scores each named list of empty batch-1 caches on the tokens `texts`, `[texts, length]`.

    Positions from 256 on are scored, or the second half of a shorter text. If some caches drop tokens, all are scored
    from where those have begun to.
    """
    texts = np.asarray(texts)
    if texts.ndim != 2 or not texts.size or texts.shape[1] < 4:
        raise KVCacheError(f"texts must be tokens [texts, length of 4 or more], got {texts.shape}", "texts")

    positions = np.arange(length := texts.shape[1])[None]
    rooms = [x.cache.spec.retention.span for each in caches.values() for x in each if isinstance(x, Budgeted)]
    if (first := max([min(_FIRST_SCORED, length // 2), *rooms])) > length - 2:
        raise KVCacheError(f"texts of {length} tokens are too short for these caches to drop any", "texts")
    scored = (positions >= first) & (positions < length - 1)
    backend = "auto" if jax.default_backend() == "cpu" else "xla"  # a GPU's kernels keep only 16 bits
    trees = {name: empty_tree(each) for name, each in caches.items()}
    scores: dict[str, list[np.ndarray]] = {name: [] for name in caches}
    for tokens in texts:
        forward = functools.partial(_hidden, model, tokens, progress)
        exact, _ = forward(model.init_caches(1, length, dtype="float32", backend=backend))
        reference = Reference(exact, scored, functools.partial(logits_of, model), np.roll(tokens, -1)[None])
        for name, tree in trees.items():
            scores[name].append(token_scores(forward, tree, tree.caches.values(), reference))
    return {name: summarize(scores[name], _bits(model, caches[name], length)) for name in caches}


def _bits(model: Decoder, caches: Sequence[LayerCache], length: int) -> float:
    """A layer that drops tokens is weighed against all those of the text."""
    whole = jax.eval_shape(lambda: model.init_caches(1, length, backend="xla"))
    elements = sum(elements_of(full if isinstance(own, Budgeted) else own) for own, full in zip(caches, whole))
    return 8 * jkv.plan(caches).total_bytes / elements


def _hidden(model: Decoder, tokens: np.ndarray, progress: Progress, empty: Sequence[LayerCache]) -> tuple[Array, Any]:
    chunks = []
    for hidden, caches in hidden_chunks(model, tokens, empty):  # noqa: B007
        chunks.append(hidden)
        if progress:
            progress(len(hidden))
    return jnp.concatenate(chunks)[None], caches
