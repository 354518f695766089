"""A seeded spread of formats, shapes and options. A kernel that compiles for groups of four may not for others."""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jkv
from tests.support import FORMAT_NAMES, spec_named

KINDS = ("decode", "prefill", "packed", "decode", "drafts", "cross")
_GROUPS = (1, 2, 3, 4, 5, 7, 8, 12, 16)
_RETENTIONS = (jkv.Full(1024), jkv.Window(300), jkv.Window(1024, keep=4), jkv.Chunked(256))


class Case(NamedTuple):
    spec: jkv.CacheSpec
    kind: str
    group: int
    batch: int
    is_paged: bool
    options: tuple[str, ...]

    @classmethod
    def of(cls, seed):
        """Neighbouring seeds go through every kind and every group."""
        rng, name = random.Random(seed), FORMAT_NAMES[seed * 5 // 4 % len(FORMAT_NAMES)]
        dim = rng.choice([64, 128, 192, 256] if "affine" in name else [16, 48, 64, 80, 96, 128, 128, 192, 256])
        fields = rng.choice(
            [{}, {}, {"value_dim": 64}, {"rollback": 3}, {"exact": jkv.Exact(*rng.sample(range(5), 2))}]
        )
        if dim > 64 and "affine" not in name and rng.random() < 0.2:
            fields = {"latent": True, "value_dim": 64}
        dtype = rng.choice(["bfloat16", "bfloat16", "float16", "float32"])
        spec = spec_named(name, rng.choice(_RETENTIONS), dtype, heads=rng.choice([1, 2, 3]), dim=dim, **fields)
        options = tuple(each for each in ("sinks", "softcap", "return_lse") if rng.random() < 0.5)
        kind, group = KINDS[seed % len(KINDS)], _GROUPS[(seed + seed // 18) % len(_GROUPS)]
        return cls(spec, kind, group, rng.choice([1, 2, 5]), rng.random() < 0.4, options)

    def traced(self, backend):
        spec, heads = self.spec, self.spec.num_kv_heads
        lead = {"decode": (self.batch, 1), "drafts": (self.batch, 3), "packed": (150,)}.get(self.kind, (self.batch, 70))
        shapes = [(heads * self.group, spec.head_dim), (heads, spec.head_dim), (heads, spec.value_dim or spec.head_dim)]
        q, k, v = (jax.ShapeDtypeStruct((*lead, *shape), spec.key_format.dtype) for shape in shapes)
        options = {"sinks": jnp.ones(heads * self.group), "softcap": 30.0, "return_lse": True}
        options = {name: options[name] for name in self.options}

        def empty():
            if self.is_paged:
                return jkv.init_paged(spec, self.batch, num_pages=40, backend=backend)
            return jkv.init(spec, self.batch, backend=backend)

        def step(cache, q, k, v):
            if self.kind == "packed":
                options.pop("return_lse", None)
                return jkv.attend_packed(cache, q, k, v, jnp.arange(self.batch + 1) * 20, **options)
            tokens = () if self.kind == "cross" else (k, v)
            return jkv.attend(cache, q, *tokens, causal=bool(tokens), **options)

        return jax.jit(step).trace(jax.eval_shape(empty), q, k, None if spec.latent else v)
