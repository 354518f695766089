"""What a back end gets of a cache, and the one way in which a step changes one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from jkv.cache import exact
from jkv.cache.addressing import Rows, rows_of
from jkv.cache.kvcache import Counters, KVCache
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.spec.basis import Basis
from jkv.spec.calibration import Calibration

Result = TypeVar("Result")


class Storage(NamedTuple):
    """The arrays of some rows, and where their slots lie. It knows nothing of faults, nor of positions."""

    rows: Rows
    codes: Any
    buffers: list[exact.Buffer]
    calibration: Calibration | None  # [batch, heads, dim]
    watch: Any  # None if all is dense

    @property
    def layout(self) -> Layout:
        return self.rows.layout

    @property
    def ends(self) -> Array:
        return self.rows.counters.ends

    @property
    def token_calibration(self) -> Calibration | None:
        """For vectors `[batch, tokens, heads, dim]`."""
        return jax.tree.map(lambda x: x[:, None], self.calibration)

    @property
    def bases(self) -> list[Basis]:
        return [part.basis(self.token_calibration) for part in self.layout.record.parts]

    def after_write(self, codes: Array, buffers: list[exact.Buffer], counters: Counters) -> "Storage":
        return self._replace(rows=dataclasses.replace(self.rows, counters=counters), codes=codes, buffers=buffers)

    def finish_write(self, codes: Array, tokens: Parts, slots: Array) -> "Storage":
        """The rest of a write, in XLA, for a back end that has made the `codes` of some rounded tokens."""
        buffers = [exact.write(self.rows, buffer, tokens, slots) for buffer in self.buffers]
        return self.after_write(codes, buffers, self.rows.counters.after(self.layout, slots.max(1)))


def storage_of(cache: KVCache) -> Storage:
    return Storage(rows_of(cache), cache._codes, exact.buffers_of(cache), cache._calibration, cache._watch)


def append(cache: KVCache, write: Callable[[Storage], tuple[Result, Storage]]) -> tuple[Result, KVCache]:
    """Lets `write` add tokens to rows that `admit` has let through. The codes and the counters change together."""
    result, new = write(storage_of(cache))
    counters, bits = new.rows.counters, {type(buffer): buffer.bits for buffer in new.buffers}
    return result, dataclasses.replace(
        cache,
        lengths=counters.lengths,
        _oldest=counters.oldest,
        _oldest_exact=counters.oldest_exact,
        _codes=new.codes,
        _first=bits.get(exact.First),
        _recent=bits.get(exact.Recent),
        _calibration=new.calibration,
        _watch=new.watch,
    )
