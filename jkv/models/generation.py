"""Chunked prefill, and the decode loop."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jkv
from jkv.errors import KVCacheError, integer
from jkv.inputs import floating
from jkv.models.decoder import Block, Decoder

_CHUNK = 512

logits_of = jax.jit(Decoder.logits)


def hidden_chunks(
    model: Decoder, tokens: Any, caches: Sequence[jkv.KVCache]
) -> Iterator[tuple[Array, list[jkv.KVCache]]]:
    """Runs one row's tokens in chunks of one shape, yielding each chunk's hidden states and the caches."""
    tokens = np.asarray(tokens)
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise KVCacheError(f"tokens must be one or more integers, got {tokens.dtype} {tokens.shape}", "tokens")
    if tokens.min() < 0 or tokens.max() >= model.config.vocab_size:
        raise KVCacheError(f"tokens must lie in the vocabulary of {model.config.vocab_size}", "tokens")
    size = min(_CHUNK, 1 << (len(tokens) - 1).bit_length())
    for start in range(0, len(tokens), size):
        chunk = tokens[start : start + size]
        hidden, caches = model.hidden(np.resize(chunk, (1, size)), caches, np.arange(size)[None] < len(chunk))
        jkv.check(caches)
        yield hidden[0, : len(chunk)], caches


def prefill(
    model: Decoder,
    tokens: Sequence[int],
    caches: Sequence[jkv.KVCache],
    *,
    progress: Callable[[int], object] | None = None,
) -> tuple[Array, list[jkv.KVCache]]:
    """Appends tokens to caches of batch size 1, and gives the logits `[vocab]` of the next token."""
    for hidden, updated in hidden_chunks(model, tokens, caches):  # noqa: B007
        if progress:
            progress(len(hidden))
    return logits_of(model, hidden[-1]), updated


@jax.jit
def _sample(logits: Array, key: Array, temperature: Array) -> tuple[Array, Array]:
    """A token, or -1 if the logits are NaN, and the next key."""
    key, own = jax.random.split(key)
    token = jax.lax.cond(
        temperature > 0, lambda: jax.random.categorical(own, logits / temperature), lambda: jnp.argmax(logits)
    )
    return jnp.where(jnp.isnan(logits).any(), -1, token).astype(jnp.int32), key


def _embed(model: Decoder, token: Array) -> Array:
    return model.embed(token.reshape(1, 1))


def _choose(model: Decoder, hidden: Array, key: Array, temperature: Array) -> tuple[Array, Array]:
    return _sample(model.logits(hidden)[0, 0], key, temperature)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def _step(method: Callable, structure: Any, weights: list[Array], *arguments: Any, **donated: Any) -> Any:
    return method(jax.tree.unflatten(structure, weights), *arguments, **donated)


def _bound(method: Callable, module: Any) -> Callable:
    """A jitted method, on a module that is flattened once: that costs milliseconds, which every step would pay."""
    weights, structure = jax.tree.flatten(module)
    return functools.partial(_step, method, structure, weights)


def check_sampling(temperature: float, seed: int) -> None:
    integer("seed", seed, 0, 2**32 - 1)
    if not 0 <= temperature < math.inf:
        raise KVCacheError(f"temperature must be finite and not negative, got {temperature}", "temperature")


def generate(
    model: Decoder,
    logits: Array,
    caches: Sequence[jkv.KVCache],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
    stop_tokens: Collection[int] = (),
) -> Iterator[int]:
    """Yields the tokens that follow a `prefill`: greedy at temperature 0, else sampled.

    The caches passed in stay usable; the loop works in place on a copy.
    """
    check_sampling(temperature, seed)
    logits, caches = floating("logits", logits, (model.config.vocab_size,)), model._one_a_layer("caches", caches)
    # A call for each layer, so that layers that look alike compile once between them.
    blocks = [_bound(Block.__call__, block) for block in model.layers]
    embed, choose = _bound(_embed, model), _bound(_choose, model)
    caches, heat = jax.tree.map(jnp.copy, list(caches)), jnp.float32(temperature)
    token, key = _sample(logits, jax.random.key(seed), heat)
    for i in range(integer("max_new_tokens", max_new_tokens)):
        if i:
            x = embed(token)
            for layer, block in enumerate(blocks):
                x, caches[layer] = block(x, cache=caches[layer])
            token, key = choose(x, key, heat)
        if (value := int(token)) < 0:
            jkv.check(caches)
            raise KVCacheError("the model's logits are NaN", "logits")
        if value in stop_tokens:
            return
        yield value
