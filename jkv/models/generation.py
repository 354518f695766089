"""Chunked prefill, and the decode loop."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from jkv.arrays import on_host
from jkv.cache.kvcache import ends_of, is_cache, layout_of
from jkv.cache.trees import tree_of
from jkv.errors import MAX_LENGTH, KVCacheError, expect_type, integer
from jkv.inputs import floating
from jkv.models.decoder import Block, Decoder, LayerCache
from jkv.models.dropping import ROOM, Budgeted

_CHUNK = 512

logits_of = jax.jit(Decoder.logits)


def _checked(model: Decoder, tokens: Any) -> np.ndarray:
    try:
        tokens = np.asarray(tokens)
    except ValueError:
        raise KVCacheError("tokens must be a list of integers, or one such list for each row", "tokens") from None
    if tokens.shape == (0,):
        raise KVCacheError("each prompt needs one or more tokens, and one has none", "tokens")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        expected = "one or more integers, as a tokenizer's chat or encode gives them"
        raise KVCacheError(f"tokens must be {expected}, got {tokens.dtype} {tokens.shape}", "tokens")
    if tokens.min() < 0 or tokens.max() >= model.config.vocab_size:
        raise KVCacheError(f"tokens must lie in the vocabulary of {model.config.vocab_size}", "tokens")
    return tokens


def _chunks(model: Decoder, prompts: Sequence[Any], caches: Sequence[LayerCache]) -> Iterator[tuple[Array, Any, list]]:
    """Runs chunks of one shape. Yields each one's hidden states, how many tokens each row had in it, and the caches."""
    expect_type("model", model, Decoder, "a Decoder, as models.load gives")
    prompts, caches = [_checked(model, each) for each in prompts], model._one_a_layer("caches", caches)
    if len(prompts) != (rows := tree_of(caches).batch_size):
        raise KVCacheError(f"the caches have {rows} rows, so they need as many prompts, not {len(prompts)}", "tokens")
    longest, most = max(map(len, prompts)), ROOM if any(isinstance(x, Budgeted) for x in caches) else _CHUNK
    size = min(most, 1 << (longest - 1).bit_length())
    for start in range(0, longest, size):
        pieces = [each[start : start + size] for each in prompts]
        tokens = np.array([np.pad(x, (0, size - len(x))) for x in pieces], np.int32)
        counts = np.array([len(x) for x in pieces])
        hidden, caches = model.hidden(tokens, caches, np.arange(size) < counts[:, None])
        jkv.check(caches)
        yield hidden, counts, caches


def hidden_chunks(model: Decoder, tokens: Any, caches: Sequence[LayerCache]) -> Iterator[tuple[Array, list]]:
    """For one row, each chunk's hidden states and the caches."""
    return ((hidden[0, : counts[0]], after) for hidden, counts, after in _chunks(model, [tokens], caches))


def prefill(
    model: Decoder,
    tokens: Sequence[int] | Sequence[Sequence[int]],
    caches: Sequence[LayerCache],
    *,
    progress: Callable[[int], object] | None = None,
) -> tuple[Array, list]:
    """Appends a prompt to the caches, or a list of prompts of any lengths, one to each row.

    Returns:
        The logits of the next token, `[vocab]` for one prompt and `[batch, vocab]` for a list, and the new caches.
    """
    is_list = isinstance(tokens, Sequence | np.ndarray | Array) and np.iterable(tokens)
    is_batch = is_list and any(map(np.iterable, tokens[:1]))
    last: Any = 0
    for hidden, counts, updated in _chunks(model, tokens if is_batch else [tokens], caches):  # noqa: B007
        last = jnp.where(counts[:, None] > 0, hidden[np.arange(len(counts)), counts - 1], last)
        if progress:
            progress(int(counts.sum()))
    return logits_of(model, last if is_batch else last[0]), updated


@jax.jit
def _sample(logits: Array, key: Array, temperature: Array) -> tuple[Array, Array]:
    """Each row's token, or -1 if its logits are NaN, and the next key."""
    key, own = jax.random.split(key)
    draw = functools.partial(jax.random.categorical, own, logits / temperature)
    tokens = jax.lax.cond(temperature > 0, draw, lambda: jnp.argmax(logits, -1))
    return jnp.where(jnp.isnan(logits).any(-1), -1, tokens).astype(jnp.int32), key


def _embed(model: Decoder, tokens: Array) -> Array:
    return model.embed(jnp.maximum(tokens, 0)[:, None])


def _choose(model: Decoder, hidden: Array, key: Array, temperature: Array) -> tuple[Array, Array]:
    return _sample(model.logits(hidden)[:, 0], key, temperature)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def _step(method: Callable, structure: Any, weights: list[Array], *arguments: Any, **keywords: Any) -> Any:
    return method(jax.tree.unflatten(structure, weights), *arguments, **keywords)


def _bound(method: Callable, module: Any) -> Callable:
    """A jitted method, on a module that is flattened once: that costs milliseconds, which every step would pay."""
    weights, structure = jax.tree.flatten(module)
    return functools.partial(_step, method, structure, weights)


def check_sampling(temperature: float, seed: int) -> None:
    integer("seed", seed, 0, 2**32 - 1)
    if not (isinstance(temperature, numbers.Real | np.ndarray | Array) and 0 <= temperature < math.inf):
        raise KVCacheError(f"temperature must be finite and not negative, got {temperature!r:.80}", "temperature")


def _room(caches: Sequence[LayerCache]) -> Any:
    """For how many more tokens in each row. A layer that drops tokens is never full."""
    each = (layout_of(cache).max_length - on_host(ends_of(cache)) for cache in filter(is_cache, caches))
    return functools.reduce(np.minimum, each, MAX_LENGTH)


class Generation(Iterator[Any]):
    """The iterator that `generate` gives. It works in place, on a copy of the caches."""

    def __init__(
        self, model: Decoder, logits: Array, caches: Sequence, count: int, temperature: float, seed: int, stops: list
    ) -> None:
        # A call for each layer, so that layers that look alike compile once between them.
        self._blocks = [_bound(Block.__call__, block) for block in model.layers]
        self._embed, self._choose = _bound(_embed, model), _bound(_choose, model)
        self._caches, self._heat = jax.tree.map(jnp.copy, list(caches)), jnp.float32(temperature)
        self._tokens, self._key = _sample(jnp.atleast_2d(logits), jax.random.key(seed), self._heat)
        self._is_batch, self._left, self._stops = logits.ndim == 2, count, stops
        self._is_live, self._is_owed, self._room = np.ones(len(self._tokens), bool), False, _room(caches)

    def __next__(self) -> Any:
        if not (self._left and self._is_live.any()):
            raise StopIteration
        self._catch_up()
        if ((tokens := np.asarray(self._tokens))[self._is_live] < 0).any():
            jkv.check(self._caches)
            raise KVCacheError("the model's logits are NaN", "logits")
        self._is_live = self._is_live & ~np.isin(tokens, self._stops)
        if not self._is_live.any():
            raise StopIteration
        # Before the step, so that the caches stay whole. The last token needs room only if they are asked for.
        if self._left > 1 and (is_full := self._is_live & (self._room < 1)).any():
            remedy = "make them with a larger capacity, or give each layer one with jkv.convert"
            raise KVCacheError(f"overflow: row {is_full.argmax()} has filled its caches; {remedy}", "capacity")
        self._left, self._is_owed, self._room = self._left - 1, True, self._room - self._is_live
        found = [int(x) if live else None for x, live in zip(tokens, self._is_live)]
        return found if self._is_batch else found[0]

    @property
    def caches(self) -> list:
        """With the prompt and every token that has been yielded, so without a stop token."""
        self._catch_up()
        jkv.check(self._caches)
        return jax.tree.map(jnp.copy, self._caches) if self._left and self._is_live.any() else list(self._caches)

    def _catch_up(self) -> None:
        """Runs the tokens that were yielded last. Until someone asks for more, they need no time and no room."""
        if self._is_owed:
            x, valid = self._embed(self._tokens), jnp.asarray(self._is_live[:, None]) if self._is_batch else None
            for layer, block in enumerate(self._blocks):
                x, self._caches[layer] = block(x, cache=self._caches[layer], valid=valid)
            (self._tokens, self._key), self._is_owed = self._choose(x, self._key, self._heat), False

    def close(self) -> None:
        """Ends the iteration, as on a generator."""
        self._left = 0


def generate(
    model: Decoder,
    logits: Array,
    caches: Sequence[LayerCache],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
    stop_tokens: Collection[int] = (),
) -> Generation:
    """Yields the tokens that follow a `prefill`: greedy at temperature 0, else sampled.

    For logits `[batch, vocab]` each step yields a list, with None for the rows that have stopped. The result's
    `caches` hold the answer too, for the next turn. Those that were passed in stay as they are.
    """
    expect_type("model", model, Decoder, "a Decoder, as models.load gives")
    check_sampling(temperature, seed)
    tree, logits = tree_of(model._one_a_layer("caches", caches)), floating("logits", logits)
    if not all(on_host(cache.lengths).all() for cache in tree.caches.values()):
        raise KVCacheError("a row of the caches is empty; pass the caches that prefill returned", "caches")
    rows = tree.batch_size
    logits = floating("logits", logits, (rows, model.config.vocab_size)[rows == 1 and logits.ndim == 1 :])
    expect_type("stop_tokens", stop_tokens, Collection, "a collection of tokens")
    stops = [integer("stop_tokens", x.item() if isinstance(x, Array) else x, -1) for x in stop_tokens]
    return Generation(model, logits, caches, integer("max_new_tokens", max_new_tokens), temperature, seed, stops)
