"""How far some caches move a model's predictions from those with float32 dense caches."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jkv.arrays import is_traced, on_host, standard_promotion
from jkv.cache import views
from jkv.cache.faults import raise_faults
from jkv.cache.kvcache import KVCache, is_cache, layout_of, lenient, table_of
from jkv.cache.leaves import abstract_cache, page_counts
from jkv.cache.probes import attach, probe_of
from jkv.cache.trees import Tree, tree_of
from jkv.calibration.given import Calibration
from jkv.create.empty import choose_layout, create
from jkv.errors import MAX_LENGTH, KVCacheError
from jkv.inputs import Numbers, binary, floating
from jkv.paging.tables import set_pages
from jkv.planning import plan
from jkv.spec.layer import CacheSpec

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
        perplexity_ratio: Of the perplexities on the text, from `jkv.models.evaluate`. None from `jkv.fidelity` and
            `jkv.fit`, which never see the tokens.
        scored_tokens: How many positions were scored.
    """

    bits_per_element: float
    kl: float
    kl_standard_error: float
    top_token_agreement: float
    perplexity_ratio: float | None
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

    Raises:
        KVCacheError: If it would measure nothing: `forward` does not use the caches, or the sample reads no code.
    """
    tree = empty_tree(caches)
    exact = run(forward, tree, map(unquantized, tree.caches.values()))
    return measured(forward, tree, list(tree.caches.values()), Reference.of(*exact, valid))


class Reference(NamedTuple):
    """What the model gives with float32 dense caches."""

    outputs: Array  # [batch, tokens, vocabulary], or whatever `head` takes
    scored: np.ndarray  # booleans [batch, tokens]
    head: Callable[[Array], Array] = lambda logits: logits  # gives a few tokens' logits, if all would be too large
    following: np.ndarray | None = None  # [batch, tokens]: the token that the text has next

    @classmethod
    def of(cls, logits: Array, filled: list[KVCache], valid: Numbers | None = None) -> "Reference":
        """It scores each row from the first quarter of its tokens on."""
        shape = logits.shape[:2]
        scored = np.ones(shape, bool) if valid is None else np.array(binary("valid", valid, shape))
        lengths = (on_host(cache.lengths) for cache in filled)
        if valid is None and max((x.sum(-1) if shape[0] == 1 else x).min() for x in lengths) < shape[1]:
            warnings.warn("a row holds fewer tokens than it has logits; if it has padding, pass valid=", stacklevel=3)
        scored &= scored.cumsum(1) > scored.sum(1, keepdims=True) // 4
        if scored.sum() < 2:
            raise KVCacheError(f"the sample has too few tokens to score: {scored.sum()}", "logits")
        return cls(logits, scored)

    def scores(self, outputs: Array) -> np.ndarray:
        """`[2 or 3, scored]`: the divergence, the agreement, and with `following` the loss in log-likelihood."""

        def of_run(run: slice) -> np.ndarray:
            following = None if self.following is None else self.following[:, run]
            return on_host(_compared(self.head(self.outputs[:, run]), self.head(outputs[:, run]), following))

        first = int(self.scored.any(0).argmax())
        runs = (slice(i, i + _LOGIT_ROWS) for i in range(first, outputs.shape[1], _LOGIT_ROWS))
        scores = np.concatenate(list(map(of_run, runs)), -1)[:, self.scored[:, first:]]
        if np.isnan(scores).any():
            raise KVCacheError("the model's logits are NaN", "logits")
        return scores

    def tokens_seen(self, filled: KVCache) -> int:
        """How many tokens the cache held at the last scored position."""
        length, unscored = int(on_host(filled.lengths).max()), int(self.scored.any(0)[::-1].argmax())
        return length - unscored if length >= self.scored.shape[1] else length  # else those were never stored


def unquantized(cache: KVCache, *, abstract: bool = False) -> KVCache:
    return emptied_like(cache, cache.spec.with_preset("dense", "float32"), abstract=abstract)


def run(forward: Forward, tree: Tree, caches: Iterable[KVCache]) -> tuple[Array, list[KVCache]]:
    """The logits, and the filled caches in the order of `tree`."""
    given = list(map(lenient, caches))
    if not all(isinstance(cache.lengths, Array) for cache in given):
        raise KVCacheError("fidelity needs real caches, which hold their calibrations", "caches")
    result = forward(jax.tree.map(_own_copy, tree.rebuilt(given)))
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise KVCacheError(f"forward must return logits and caches, got {type(result).__name__}", "forward")
    filled = list(filter(is_cache, jax.tree.leaves(result[1], is_leaf=is_cache)))
    if len(filled) != len(given):
        raise KVCacheError(f"forward must return the {len(given)} caches that it filled", "forward")
    raise_faults({name: attach(cache, None) for name, cache in zip(tree.caches, filled)})
    for name, before, after in zip(tree.caches, given, filled):
        if _marks(after) != _marks(before):
            raise KVCacheError(f"forward replaced layer {name}; it must use the caches that it is given", "forward")
        if not on_host(after.lengths).any(-1).all():
            raise KVCacheError(f"layer {name} came back empty; forward must return caches that it filled", "forward")
    logits = floating("logits", result[0])  # those of a packed call count as one row
    return floating("logits", logits[None] if logits.ndim == 2 else logits, ("batch", "tokens", "vocabulary")), filled


def _marks(cache: KVCache) -> tuple:
    """What a cache shares with the one that it was filled from."""
    return cache.key_format, cache.value_format, cache.spec.exact, type(probe_of(cache))


def _own_copy(x: Any) -> Array:
    """`forward` may donate it. Recurrent state from `jax.eval_shape` starts as zeros."""
    return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else jnp.copy(x)


def measured(forward: Forward, tree: Tree, caches: list[KVCache], reference: Reference) -> Fidelity:
    return summarize([token_scores(forward, tree, caches, reference)], bits_per_element(caches))


def token_scores(forward: Forward, tree: Tree, caches: Iterable[KVCache], reference: Reference) -> np.ndarray:
    """`Reference.scores` of the model with these caches. It refuses a measure in which no code had a part."""
    outputs, filled = run(forward, tree, caches)
    scores, coded = reference.scores(outputs), [cache for cache in filled if layout_of(cache).coded_from < MAX_LENGTH]
    if coded and all(reference.tokens_seen(cache) <= layout_of(cache).coded_from for cache in coded):
        least = min(layout_of(cache).coded_from for cache in coded)
        raise KVCacheError(f"the sample is too short to read any code: {least} tokens stay exact", "forward")
    if coded and not scores[0].any():
        raise KVCacheError("forward's logits do not depend on what the caches store, on this sample", "forward")
    return scores


@jax.jit
@standard_promotion
def _compared(reference: Array, logits: Array, following: Array | None) -> Array:
    p, q = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (reference, logits))
    scores = [_divergence(p, q), p.argmax(-1) == q.argmax(-1)]
    if following is not None:
        scores.append(jnp.take_along_axis(p - q, following[..., None], -1)[..., 0])
    return jnp.stack(scores)


def _divergence(p: Array, q: Array) -> Array:
    """The KL, from log probabilities. A model may rule tokens out with `-inf`.

    Each term has `exp(q) - exp(p)` added. That sums to zero, and leaves no term negative, so roundings cannot cancel.
    """
    gap = q - p
    close = jnp.exp(p) * gap * gap * (1 / 2 + gap * (1 / 6 + gap / 24))
    apart = jnp.exp(q) - jnp.where(p == -jnp.inf, 0, jnp.exp(p) * (1 + gap))
    return jnp.maximum(jnp.where(abs(gap) < 0.05, close, apart), 0).sum(-1)


def summarize(scores: list[np.ndarray], bits: float) -> Fidelity:
    """From the `Reference.scores` of one or more texts."""
    kl, agreement, *loss = np.concatenate(scores, 1).astype(np.float64)
    blocks = [block.mean() for block in np.array_split(kl, min(len(kl), max(2, len(kl) // _BLOCK)))]
    error = np.std(blocks) / max(len(blocks) - 1, 1) ** 0.5
    ratio = float(np.exp(np.mean(loss))) if loss else None
    return Fidelity(bits, float(kl.mean()), float(error), float(agreement.mean()), ratio, len(kl))


def elements_of(cache: KVCache) -> int:
    """Of the keys and values that it has room for."""
    return plan(unquantized(cache, abstract=True)).logical_bytes // 4


def bits_per_element(caches: Iterable[KVCache]) -> float:
    nbytes, elements = np.sum([(cache.nbytes, elements_of(cache)) for cache in caches], 0)
    return float(8 * nbytes / elements)


def empty_tree(caches: object) -> Tree:
    tree = tree_of(caches)
    if not tree.caches:
        raise KVCacheError("there is no cache in caches", "caches")
    for name, cache in tree.caches.items():
        if isinstance(cache.lengths, jax.Array) and not is_traced(cache) and on_host(cache.lengths).any():
            raise KVCacheError(f"layer {name} holds tokens; pass empty caches", "caches")
    return tree


def emptied_like(
    cache: KVCache, spec: CacheSpec, calibrations: Sequence[Calibration | None] = (), *, abstract: bool = False
) -> KVCache:
    """With the rows, pages, placement and stacking of `cache`, and with one calibration for each layer, or none.

    It keeps the back end where that can run the spec. An `abstract` one has only the shapes of its arrays.
    """
    old, (*stack, batch) = layout_of(cache), cache.lengths.shape
    layout = choose_layout(spec, "xla", old.placement, old.page_size)
    with contextlib.suppress(KVCacheError):
        layout = choose_layout(spec, old.asked_for, old.placement, old.page_size)
    leaves = abstract_cache(layout, batch, *page_counts(cache))
    if abstract:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*stack, *leaf.shape), leaf.dtype), leaves)
    layers = []
    for place, calibration in zip(np.ndindex(*stack), [*calibrations] or [None] * int(np.prod(stack))):
        layers.append(create(leaves, calibration))
        if isinstance(table := table_of(cache), jax.Array):
            layers[-1] = set_pages(layers[-1], table[place])
    return views.stack(layers, tuple(stack))
