"""How far some caches move a model's predictions from those with float32 dense caches."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import on_host, standard_promotion
from jkv.errors import KVCacheError
from jkv.fitting.empty import emptied_like, empty_tree
from jkv.inputs import Numbers, binary, floating
from jkv.operations.faults import raise_faults
from jkv.operations.trees import Tree
from jkv.planning import plan
from jkv.state.cache import KVCache, is_cache, with_probe

# The caller's model on a sample text: from caches to logits `[batch, tokens, vocabulary]` and the new caches.
Forward = Callable[[Any], tuple[Array, Any]]

_BLOCK = 64  # neighbouring tokens err together, so the standard error is taken over blocks of them
_LOGIT_ROWS = 128


@dataclasses.dataclass(frozen=True)
class Fidelity:
    """Against the model with an unquantized float32 cache.

    Attributes:
        bits_per_element: Everything that the caches allocate, over the elements of keys and values that they hold.
        kl: The mean divergence of the next-token distribution, in nats.
        kl_standard_error: Its standard error.
        top_token_agreement: How often the likeliest token stays the same.
        perplexity_ratio: On the text. `jkv.fidelity` never sees the tokens, so it gives the ratio to expect on text
            that the model itself would write, which is `exp(kl)`.
        scored_tokens: How many positions were scored.
    """

    bits_per_element: float
    kl: float
    kl_standard_error: float
    top_token_agreement: float
    perplexity_ratio: float
    scored_tokens: int


def fidelity(forward: Forward, caches: object, *, valid: Numbers | None = None) -> Fidelity:
    """Measures how far some caches move a model's predictions, from the first quarter of the tokens on.

    Args:
        forward: Runs your model on a sample text. It takes the caches, and gives logits `[batch, tokens, vocabulary]`
            and the new caches. It may be jitted, and may donate them.
        caches: Empty caches, in any pytree. They stay usable.
        valid: If the sample has padding, booleans `[batch, tokens]` that are true for the tokens to score.

    Returns:
        The result, against the same model with float32 dense caches.
    """
    tree = empty_tree(caches)
    if not all(isinstance(cache.lengths, Array) for cache in tree.caches.values()):
        raise KVCacheError("fidelity needs real caches, which hold their calibrations", "caches")
    exact = run(forward, tree, map(unquantized, tree.caches.values()))
    return measured(forward, tree, list(tree.caches.values()), Reference.of(*exact, valid))


class Reference(NamedTuple):
    logits: Array
    scored: np.ndarray  # booleans [batch, tokens]

    @classmethod
    def of(cls, logits: Array, filled: list[KVCache], valid: Numbers | None = None) -> "Reference":
        shape = logits.shape[:2]
        scored = np.ones(shape, bool) if valid is None else np.array(binary("valid", valid, shape))
        if valid is None and max(on_host(cache.lengths).min() for cache in filled) < shape[1]:
            warnings.warn("a row holds fewer tokens than it has logits; if it has padding, pass valid=", stacklevel=3)
        scored &= scored.cumsum(1) > scored.sum(1, keepdims=True) // 4
        if scored.sum() < 2:
            raise KVCacheError(f"the sample has too few tokens to score: {scored.sum()}", "logits")
        return cls(logits, scored)

    def scores(self, logits: Array) -> np.ndarray:
        """`[2, scored]`: the divergence and the agreement."""
        first = int(self.scored.any(0).argmax())
        runs = (slice(i, i + _LOGIT_ROWS) for i in range(first, logits.shape[1], _LOGIT_ROWS))
        scores = np.concatenate([on_host(compared(self.logits[:, run], logits[:, run])) for run in runs], -1)
        if np.isnan(scores := scores[:, self.scored[:, first:]]).any():
            raise KVCacheError("the model's logits are NaN", "logits")
        return scores


def unquantized(cache: KVCache, *, abstract: bool = False) -> KVCache:
    return emptied_like(cache, cache.spec.with_preset("dense", "float32"), abstract=abstract)


def run(forward: Forward, tree: Tree, caches: Iterable[KVCache]) -> tuple[Array, list[KVCache]]:
    """The logits, and the filled caches in the order of `tree`."""
    result = forward(jax.tree.map(_own_copy, tree.rebuilt(caches)))
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise KVCacheError(f"forward must return logits and caches, got {type(result).__name__}", "forward")
    filled = list(filter(is_cache, jax.tree.leaves(result[1], is_leaf=is_cache)))
    if len(filled) != len(tree.caches) or not any(on_host(cache.lengths).any() for cache in filled):
        raise KVCacheError(f"forward must return the {len(tree.caches)} caches that it filled", "forward")
    raise_faults({name: with_probe(cache, None) for name, cache in zip(tree.caches, filled)})
    return floating("logits", result[0], ("batch", "tokens", "vocabulary")), filled


def _own_copy(x: Any) -> Array:
    """`forward` may donate it. Recurrent state from `jax.eval_shape` starts as zeros."""
    return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else jnp.copy(x)


def measured(forward: Forward, tree: Tree, caches: list[KVCache], reference: Reference) -> Fidelity:
    kl, agreement = reference.scores(run(forward, tree, caches)[0])
    return summarize([np.stack([kl, agreement, kl])], bits_per_element(caches))


@jax.jit
@standard_promotion
def compared(reference: Array, logits: Array) -> Array:
    """The divergence, and whether the likeliest token is the same. A model may rule tokens out with `-inf`."""
    p, q = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (reference, logits))
    return jnp.stack([jnp.where(p == -jnp.inf, 0, jnp.exp(p) * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1)])


def summarize(scores: list[np.ndarray], bits: float) -> Fidelity:
    """From arrays `[3, scored]` of the divergence, the agreement, and the loss in log-likelihood."""
    kl, agreement, loss = np.concatenate(scores, 1).astype(np.float64)
    blocks = [block.mean() for block in np.array_split(kl, min(len(kl), max(2, len(kl) // _BLOCK)))]
    error = np.std(blocks) / max(len(blocks) - 1, 1) ** 0.5
    ratio = np.exp(loss.mean())
    return Fidelity(bits, float(kl.mean()), float(error), float(agreement.mean()), float(ratio), len(kl))


def elements_of(cache: KVCache) -> int:
    """Of the keys and values that it has room for."""
    return plan(unquantized(cache, abstract=True)).logical_bytes // 4


def bits_per_element(caches: Iterable[KVCache]) -> float:
    nbytes, elements = np.sum([(cache.nbytes, elements_of(cache)) for cache in caches], 0)
    return float(8 * nbytes / elements)
