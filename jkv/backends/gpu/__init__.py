"""Mosaic GPU kernels for every NVIDIA GPU since Ampere.

A row with one new token goes through the two launches of `decode`, and a row with more through those of `prefill`.
"""

import dataclasses
from typing import Any

import jax
from jax import Array

from jkv.backends import xla
from jkv.backends.base import Target
from jkv.backends.gpu import chip, decode, flash, prefill, tiles
from jkv.backends.gpu.work import Refs
from jkv.backends.interface import Attended, Call
from jkv.backends.pallas import PallasBackend
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage

_WIDEST = 256  # the dim of 64 decoded vectors that fit the registers


class Gpu(PallasBackend):
    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        if (gpu := chip.current()).generation < 8:
            return f"its kernels need an NVIDIA GPU since Ampere, got compute capability {gpu.capability}"
        for part in layout.record.parts:
            if part.dim % 16 or part.dim > (512 if layout.spec.latent else _WIDEST):
                return f"its kernels need dims that are multiples of 16, up to 256, or 512 in a latent; got {part.dim}"
        if not gpu.blocks_with(flash.shared_memory(layout.record)):
            return "its kernels would need more shared memory than this GPU has; use bfloat16"
        return super().unsupported(layout, target)

    def read(self, layout: Layout, codes: Array, ids: Array) -> Parts:
        fits = all(part.dim <= _WIDEST for part in layout.record.parts)
        return (tiles.read if fits else xla.BACKEND.read)(layout, codes, ids)

    def write(self, storage: Storage, call: Call) -> Storage:
        prefill.store(refs := Refs.of(storage, call), prefill.encode(refs, keeps_floats=False))
        return refs.frozen(storage)

    def attend(self, storage: Storage, call: Call) -> Attended:
        return self.attend_and_write(storage, call)[0]

    def attend_and_write(self, storage: Storage, call: Call) -> tuple[Attended, Storage]:
        """It writes whatever tokens the call has."""
        refs = Refs.of(storage, call)
        result: Any = Attended.blank(storage.layout, refs.call.q)
        result = result._replace(lse=result.lse if call.wants_lse else None)
        if call.width == 1:  # the kernels give every token its result, so no launch need clear it
            result = decode.step(refs, jax.eval_shape(lambda: result))
        else:
            outputs = jax.tree.map(jax.new_ref, result)
            if not call.width:
                decode.step(dataclasses.replace(refs, takes=lambda sizes: sizes == 1), outputs)
                refs = dataclasses.replace(refs, takes=lambda sizes: sizes > 1)
            prefill.step(refs, outputs)
            result = jax.tree.map(jax.freeze, outputs)
        out, lse = jax.tree.map(lambda x: x.reshape(*call.q.shape[:2], *x.shape[3:]), result)
        return Attended(out.astype(call.q.dtype), lse), refs.frozen(storage)


BACKEND = Gpu()
