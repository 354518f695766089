"""Chunked prefill, and the decode loop."""

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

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
from jkv.models.shapes import retention_for
from jkv.spec.retention import Retention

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


class _Sampling(NamedTuple):
    key: Array
    temperature: Any
    top_p: Any


@jax.jit
def _sample(logits: Array, sampling: _Sampling) -> tuple[Array, _Sampling]:
    """Each row's token, or -1 if its logits are NaN, and the next key."""
    (key, own), scaled = jax.random.split(sampling.key), logits / sampling.temperature

    def nucleus() -> Array:
        ordered = jnp.sort(scaled, descending=True)
        is_in = jnp.cumsum(shares := jax.nn.softmax(ordered), -1) - shares < sampling.top_p
        return jnp.where(scaled >= ordered.min(-1, keepdims=True, where=is_in, initial=jnp.inf), scaled, -jnp.inf)

    def draw() -> Array:
        return jax.random.categorical(own, jax.lax.cond(sampling.top_p < 1, nucleus, lambda: scaled))

    tokens = jax.lax.cond(sampling.temperature > 0, draw, lambda: jnp.argmax(logits, -1))
    return jnp.where(jnp.isnan(logits).any(-1), -1, tokens).astype(jnp.int32), sampling._replace(key=key)


def _embed(model: Decoder, tokens: Array) -> Array:
    return model.embed(jnp.maximum(tokens, 0)[:, None])


def _choose(model: Decoder, hidden: Array, earlier: Array, is_live: Array, sampling: _Sampling) -> tuple:
    """A row that has ended keeps its `earlier` logits."""
    logits = jnp.where(is_live, model.logits(hidden)[:, 0], earlier)
    return logits, *_sample(logits, sampling)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def _step(method: Callable, structure: Any, weights: list[Array], *arguments: Any, **keywords: Any) -> Any:
    return method(jax.tree.unflatten(structure, weights), *arguments, **keywords)


def _bound(method: Callable, module: Any) -> Callable:
    """A jitted method, on a module that is flattened once: that costs milliseconds, which every step would pay."""
    weights, structure = jax.tree.flatten(module)
    return functools.partial(_step, method, structure, weights)


def check_sampling(temperature: float, top_p: float, seed: int) -> None:
    integer("seed", seed, 0, 2**32 - 1)
    if not (isinstance(temperature, numbers.Real | np.ndarray | Array) and 0 <= temperature < math.inf):
        raise KVCacheError(f"temperature must be finite and not negative, got {temperature!r:.80}", "temperature")
    if not (isinstance(top_p, numbers.Real | np.ndarray | Array) and 0 < top_p <= 1):
        raise KVCacheError(f"top_p must be above 0 and at most 1, got {top_p!r:.80}", "top_p")


def _room(caches: Sequence[LayerCache]) -> Any:
    """For how many more tokens in each row. A layer that drops tokens is never full."""
    each = (layout_of(cache).max_length - on_host(ends_of(cache)) for cache in filter(is_cache, caches))
    return functools.reduce(np.minimum, each, MAX_LENGTH)


def _with_one_more_slot(cache: LayerCache, local: Retention | None) -> LayerCache:
    if not is_cache(cache) or layout_of(cache).is_ring:
        return cache
    retention = retention_for(local, cache.spec.retention.span + 1)
    return jkv.convert(cache, dataclasses.replace(cache.spec, retention=retention))


class Generation(Iterator[Any]):
    """The iterator that `generate` gives. It works in place, on a copy of the caches."""

    def __init__(
        self, model: Decoder, logits: Array, caches: Sequence, count: int, sampling: _Sampling, stops: list
    ) -> None:
        # A call for each layer, so that layers that look alike compile once between them.
        self._blocks = [_bound(Block.__call__, block) for block in model.layers]
        self._embed, self._choose = _bound(_embed, model), _bound(_choose, model)
        self._caches, self._logits = jax.tree.map(jnp.copy, list(caches)), jnp.atleast_2d(logits).astype(jnp.float32)
        self._tokens, self._sampling = _sample(self._logits, sampling)
        self._windows = model._windows
        self._is_batch, self._left, self._stops = logits.ndim == 2, count, stops
        self._ends, self._is_owed, self._room = np.full(len(self._tokens), None), False, _room(caches)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        self._catch_up()
        if ((tokens := np.asarray(self._tokens))[self._is_live] < 0).any():
            jkv.check(self._caches)
            raise KVCacheError("the model's logits are NaN", "logits")
        self._ends[self._is_live & np.isin(tokens, self._stops)] = "stop"
        # Before the step, so that the caches stay whole. The last token needs room only if they are asked for.
        if self._left > 1 and (is_full := self._is_live & (self._room < 1)).any():
            self._ends[is_full] = "capacity"
            remedy = "make them with a larger capacity, or jkv.convert them to larger cache_specs of the model"
            message = f"overflow: row {', '.join(map(str, np.flatnonzero(is_full)))} has filled its caches; {remedy}"
            if not self._is_batch:
                raise KVCacheError(message, "capacity")
            warnings.warn(message, stacklevel=2)
        if self._has_ended:
            raise StopIteration
        self._left, self._is_owed, self._room = self._left - 1, True, self._room - self._is_live
        return self._per_row([int(x) if live else None for x, live in zip(tokens, self._is_live)])

    @property
    def finish_reason(self) -> Any:
        """Why each row has ended: "stop" for a stop token, "length", or "capacity". None while it goes on."""
        return self._per_row([end or (None if self._left else "length") for end in self._ends])

    @property
    def caches(self) -> list:
        """With the prompt and every token that has been yielded, so without a stop token.

        If the very last token finds them full, they grow by one slot.
        """
        self._catch_up()
        jkv.check(self._caches)
        return list(self._caches) if self._has_ended else jax.tree.map(jnp.copy, self._caches)

    @property
    def logits(self) -> Array:
        """Of the token that follows those in `caches`."""
        self._catch_up()
        return self._per_row(self._logits)

    @property
    def _is_live(self) -> np.ndarray:
        return ~self._ends.astype(bool)

    @property
    def _has_ended(self) -> bool:
        return not (self._left and self._is_live.any())

    def _per_row(self, values: Any) -> Any:
        return values if self._is_batch else values[0]

    def _catch_up(self) -> None:
        """Runs the tokens that were yielded last. Until someone asks for more, they need no time and no room."""
        if not self._is_owed:
            return
        if np.min(self._room) < 0:
            self._caches = list(map(_with_one_more_slot, self._caches, self._windows))
        x, is_live, self._is_owed = self._embed(self._tokens), jnp.asarray(self._is_live[:, None]), False
        for layer, block in enumerate(self._blocks):
            x, self._caches[layer] = block(x, cache=self._caches[layer], valid=is_live if self._is_batch else None)
        self._logits, self._tokens, self._sampling = self._choose(x, self._logits, is_live, self._sampling)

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
    top_p: float = 1.0,
    seed: int = 0,
    stop_tokens: Collection[int] = (),
) -> Generation:
    """Yields the tokens that follow a `prefill`: greedy at temperature 0, else sampled from the likeliest `top_p`.

    For logits `[batch, vocab]` each step yields a list, with None for the rows that have ended. A row that fills its
    caches ends alone, with a warning; a single prompt raises then. The result tells why each row ended, and has the
    caches and logits to go on from. Those that were passed in stay as they are.
    """
    expect_type("model", model, Decoder, "a Decoder, as models.load gives")
    check_sampling(temperature, top_p, seed)
    tree, logits = tree_of(model._checked(caches)), floating("logits", logits)
    if not all(on_host(cache.lengths).all() for cache in tree.caches.values()):
        raise KVCacheError("a row of the caches is empty; pass the caches that prefill returned", "caches")
    rows = tree.batch_size
    logits = floating("logits", logits, (rows, model.config.vocab_size)[rows == 1 and logits.ndim == 1 :])
    expect_type("stop_tokens", stop_tokens, Collection, "a collection of tokens")
    stops = [integer("stop_tokens", x.item() if isinstance(x, Array) else x, -1) for x in stop_tokens]
    sampling = _Sampling(jax.random.key(seed), jnp.float32(temperature), jnp.float32(top_p))
    return Generation(model, logits, caches, integer("max_new_tokens", max_new_tokens), sampling, stops)
