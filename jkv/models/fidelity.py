"""How far a cache format moves a model's predictions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from jkv.errors import KVCacheError
from jkv.fitting.fidelity import Fidelity, bits_per_element, compared, summarize
from jkv.models.decoder import Decoder
from jkv.models.generation import hidden_chunks

_FIRST_SCORED = 256
_LOGIT_ROWS = 256


def evaluate(
    model: Decoder,
    texts: Any,
    caches: Mapping[str, Sequence[jkv.KVCache]],
    *,
    progress: Callable[[int], object] | None = None,
) -> dict[str, Fidelity]:
    """Scores each named list of empty batch-1 caches on the tokens `texts`, `[texts, length]`.

    Positions from 256 on are scored, or the second half of a shorter text.
    """
    texts = np.asarray(texts)
    if texts.ndim != 2 or not texts.size or texts.shape[1] < 4:
        raise KVCacheError(f"texts must be tokens [texts, length of 4 or more], got {texts.shape}", "texts")

    def run(tokens: np.ndarray, empty: Sequence[jkv.KVCache]) -> Array:
        chunks = []
        for hidden, _ in hidden_chunks(model, tokens, empty):
            chunks.append(hidden)
            if progress:
                progress(len(hidden))
        return jnp.concatenate(chunks)

    exact_backend = "auto" if jax.default_backend() == "cpu" else "xla"  # a GPU's kernels keep only 16 bits
    scores: dict[str, list[np.ndarray]] = {name: [] for name in caches}
    for tokens in texts:
        reference = run(tokens, model.init_caches(1, len(tokens), dtype="float32", backend=exact_backend))
        for name, empty in caches.items():
            scores[name].append(_token_scores(model, tokens, reference, run(tokens, empty)))
    return {name: summarize(scores[name], bits_per_element(caches[name])) for name in caches}


def _token_scores(model: Decoder, tokens: np.ndarray, reference: Array, hidden: Array) -> np.ndarray:
    """`[3, scored]`: the divergence, the agreement, and the loss in log-likelihood."""
    first, end = min(_FIRST_SCORED, len(tokens) // 2), len(tokens) - 1
    runs = (slice(i, min(i + _LOGIT_ROWS, end)) for i in range(first, end, _LOGIT_ROWS))
    return np.concatenate([_compare(model, reference[run], hidden[run], tokens[1:][run]) for run in runs], 1)


@jax.jit
def _compare(model: Decoder, reference: Array, hidden: Array, targets: Array) -> Array:
    logits = model.logits(reference), model.logits(hidden)
    p, q = map(jax.nn.log_softmax, logits)
    loss = jnp.take_along_axis(p - q, targets[:, None], 1)[:, 0]
    return jnp.stack([*compared(*logits), loss])
