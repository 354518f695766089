"""The network. Its parameters bear the names that Hugging Face checkpoints give them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jkv
from jkv import rope
from jkv.arrays import standard_promotion
from jkv.errors import KVCacheError, expect_type, integer
from jkv.flax.library import nnx
from jkv.inputs import Numbers, binary, integers
from jkv.models.config import Config, rope_frequencies
from jkv.models.dropping import LEAST_KEEP, ROOM, Budgeted
from jkv.models.shapes import retention_for
from jkv.spec.reach import Reach
from jkv.spec.retention import Retention

LayerCache = jkv.KVCache | Budgeted


class Linear(nnx.Module):
    """The weight is `[out, in]`, as in a checkpoint."""

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (outputs, inputs), dtype) * inputs**-0.5)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Array) -> Array:
        # With the weight on the right, a product with a few tokens takes up to twice as long on a CPU.
        y = jnp.moveaxis(jnp.tensordot(self.weight[...], x, (1, -1)), 0, -1)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike) -> None:
        self.weight, self.eps = nnx.Param(jnp.ones(size, dtype)), eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * self.weight[...]


class Block(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = c = config
        self.input_layernorm = RMSNorm(c.hidden_size, c.norm_eps, dtype)
        self.q_proj = Linear(c.hidden_size, c.num_heads * c.head_dim, c.qkv_bias, dtype, rngs)
        self.k_proj = Linear(c.hidden_size, c.num_kv_heads * c.head_dim, c.qkv_bias, dtype, rngs)
        self.v_proj = Linear(c.hidden_size, c.num_kv_heads * c.head_dim, c.qkv_bias, dtype, rngs)
        self.o_proj = Linear(c.num_heads * c.head_dim, c.hidden_size, c.out_bias, dtype, rngs)
        self.q_norm = RMSNorm(c.head_dim, c.norm_eps, dtype) if c.qk_norm else None
        self.k_norm = RMSNorm(c.head_dim, c.norm_eps, dtype) if c.qk_norm else None
        self.post_attention_layernorm = RMSNorm(c.hidden_size, c.norm_eps, dtype)
        self.gate_proj = Linear(c.hidden_size, c.intermediate_size, c.mlp_bias, dtype, rngs)
        self.up_proj = Linear(c.hidden_size, c.intermediate_size, c.mlp_bias, dtype, rngs)
        self.down_proj = Linear(c.intermediate_size, c.hidden_size, c.mlp_bias, dtype, rngs)

    def __call__(self, x: Array, cache: LayerCache, valid: Array | None = None) -> tuple[Array, Any]:
        expect_type("cache", cache, LayerCache, "one layer's KVCache")
        positions = jkv.next_positions(cache.cache if isinstance(cache, Budgeted) else cache, x.shape[1], valid)
        q, k, v = self.project(x, positions)
        if isinstance(cache, Budgeted):
            attended, cache = cache.attend(q, k, v, positions, valid, rope_frequencies(self.config))
        else:
            attended, cache = jkv.attend(cache, q, k, v, valid=valid)
        return self.finish(x, attended), cache

    @standard_promotion
    def project(self, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        """Queries, keys and values `[batch, tokens, heads, dim]`, after RoPE."""
        x = self.input_layernorm(x)
        shape = (*x.shape[:2], -1, self.config.head_dim)
        q, k, v = (linear(x).reshape(shape) for linear in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        frequencies = rope_frequencies(self.config)
        return rope.rotate(q, positions, frequencies), rope.rotate(k, positions, frequencies), v

    @standard_promotion
    def finish(self, x: Array, attended: Array) -> Array:
        x += self.o_proj(attended.reshape(*x.shape[:2], -1))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(jax.nn.silu(self.gate_proj(normed)) * self.up_proj(normed))


# Layers that look alike share one trace and, when the model is called outside jit, one compilation.
_run_block = jax.jit(Block.__call__)


class Decoder(nnx.Module):
    """`logits, caches = model(tokens, caches)`, for prefill and decoding alike. A pytree, so `jax.jit` takes it."""

    def __init__(self, config: Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = c = config
        self.embed_tokens = Linear(c.hidden_size, c.vocab_size, False, dtype, rngs)
        self.layers = nnx.List([Block(c, dtype, rngs) for _ in range(c.num_layers)])
        self.norm = RMSNorm(c.hidden_size, c.norm_eps, dtype)
        self.lm_head = None if c.tie_embeddings else Linear(c.hidden_size, c.vocab_size, False, dtype, rngs)

    def cache_specs(
        self, capacity: int, preset: str = "dense", *, dtype: DTypeLike | None = None, rollback: int = 0
    ) -> list[jkv.CacheSpec]:
        """Each layer's spec for texts of up to `capacity` tokens. The dtype defaults to the model's."""
        c = self.config
        spec = jkv.CacheSpec(
            num_kv_heads=c.num_kv_heads, head_dim=c.head_dim, retention=jkv.Full(capacity), rollback=rollback
        ).with_preset(preset, self.norm.weight.dtype if dtype is None else dtype)
        return [dataclasses.replace(spec, retention=retention_for(window, capacity)) for window in self._windows]

    def init_caches(
        self,
        batch_size: int,
        capacity: int,
        preset: str = "dense",
        *,
        dtype: DTypeLike | None = None,
        rollback: int = 0,
        backend: str = "auto",
        calibration: Sequence[jkv.Calibration] | Literal[False] | None = None,
        keep: int | None = None,
    ) -> list:
        """With `keep`, a global layer takes a text of any length in room for `keep + 256` tokens. See `Budgeted`."""
        specs = self.cache_specs(capacity, preset, dtype=dtype, rollback=rollback)
        if keep is not None:
            small = jkv.Full(integer("keep", keep, max(LEAST_KEEP, Reach(specs[0]).exact_cells)) + ROOM)
            specs = [dataclasses.replace(x, retention=window or small) for x, window in zip(specs, self._windows)]
        calibrations = self._one_a_layer("calibration", calibration or [calibration] * len(specs))
        caches = [jkv.init(s, batch_size, backend=backend, calibration=c) for s, c in zip(specs, calibrations)]
        if keep is None:
            return caches
        return [Budgeted.around(c, self.config.num_heads, keep) if c.spec.retention == small else c for c in caches]

    def __call__(
        self, tokens: Numbers, caches: Sequence[LayerCache], valid: Numbers | None = None
    ) -> tuple[Array, list]:
        """float32 logits `[batch, tokens, vocab]`. A row that overflows gives NaN, and `jkv.check` says why."""
        hidden, caches = self.hidden(tokens, caches, valid)
        return self.logits(hidden), caches

    def hidden(self, tokens: Numbers, caches: Sequence[LayerCache], valid: Numbers | None = None) -> tuple[Array, list]:
        """The last layer's output, for callers that want the `logits` of a few positions only."""
        x, updated = self.embed(tokens), []
        valid = None if valid is None else binary("valid", valid, x.shape[:2])
        for block, cache in zip(self.layers, self._checked(caches)):
            x, cache = _run_block(block, x, cache, valid)
            updated.append(cache)
        return x, updated

    def embed(self, tokens: Numbers) -> Array:
        """A token outside the vocabulary becomes NaN."""
        table = self.embed_tokens.weight[...]
        return table.at[integers("tokens", tokens, ("batch", "tokens"))].get(mode="fill", wrap_negative_indices=False)

    @standard_promotion
    def logits(self, hidden: Array) -> Array:
        return (self.lm_head or self.embed_tokens)(self.norm(hidden)).astype(jnp.float32)

    @property
    def _windows(self) -> Sequence[Retention | None]:
        """Each layer's; None for a global one."""
        return self.config.local or [None] * self.config.num_layers

    def _checked(self, caches: Any) -> Sequence[Any]:
        """A sliding layer may have a `Full` cache only as long as that cannot outgrow its window."""
        for i, (cache, local) in enumerate(zip(self._one_a_layer("caches", caches), self._windows)):
            own = cache.spec.retention if isinstance(cache, jkv.KVCache) else None
            if isinstance(own, jkv.Full) and retention_for(local, own.span) != own:
                raise KVCacheError(f"layer {i} needs {local}, not {own}; use the model's cache_specs", "retention")
        return caches

    def _one_a_layer(self, field: str, items: Any) -> Sequence[Any]:
        if not isinstance(items, Sequence) or len(items) != len(self.layers):
            found = f"{len(items)} entries" if isinstance(items, Sequence) else f"a {type(items).__name__}"
            expected = f"a list with an entry for each of {len(self.layers)} layers"
            raise KVCacheError(f"{field} must be {expected}, got {found}", field)
        return items
