"""What a back end is."""

import abc
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.arrays import where_rows, zero_after
from jkv.backends import masks, watch
from jkv.backends.floats import Own
from jkv.backends.interface import Attended, Call
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.cache.watch import is_ruined
from jkv.encodings import Encoded
from jkv.spec.format import DTYPES, decode
from jkv.spec.reach import Reach


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str | None  # as a device names it; None if jkv has no back end for it
    is_export: bool
    is_partitioned: bool  # whether it is left to the compiler to split the call over devices


class Backend(abc.ABC):
    """Runs whole calls on one device's rows. `step` and `read` are the ways in, and the other methods their parts."""

    @abc.abstractmethod
    def tile(self, reach: Reach, page_size: int) -> int:
        """How many tokens a tile holds. `page_size` is 0 for contiguous rows."""

    @abc.abstractmethod
    def unsupported(self, layout: Layout, target: Target | None = None) -> str | None:
        """Why this back end cannot run such a cache, or cannot run it in such a program."""

    @abc.abstractmethod
    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        """Decodes the listed tiles to `[tiles, heads, tile, dim]`, in the basis of the codes."""

    def step(self, storage: Storage, call: Call) -> tuple[Attended | None, Storage]:
        """Padding gets zeros, and a row with a fault NaN. A call that writes nothing still rates the noise."""
        if call.is_usual:
            return self.attend_and_write(storage, call)
        if not call.writes:
            rehearsed, early = watch.rehearsed(storage, call, self.decoded)
            storage = storage._replace(watch=rehearsed.watch)
            return marked(self._attend_only(rehearsed, call, early), storage, call), storage
        storage = self.watch(storage, call)
        if call.q is None:
            return None, self.write(storage, call)
        attended = self._attend_only(storage, call)
        after = zero_after(call.by_segment(attended.out))  # the write then waits for those reads, and is in place
        later = call.having(first=call.segments.first + after)
        return marked(attended, storage, call), self.write(storage, later.without_queries())

    def watch(self, storage: Storage, call: Call) -> Storage:
        """Learns from a call's tokens and rates their noise, before they are written."""
        return storage if storage.watch is None else watch.watch(storage, call, self.write)

    @abc.abstractmethod
    def write(self, storage: Storage, call: Call) -> Storage:
        """Rounds the tokens, writes their codes and exact copies, and counts them."""

    @abc.abstractmethod
    def attend(self, storage: Storage, call: Call) -> Attended:
        """Attention over the stored tokens and the sinks, for a call without tokens. Padding may get anything."""

    @abc.abstractmethod
    def attend_and_write(self, storage: Storage, call: Call) -> tuple[Attended, Storage]:
        """The whole of the usual step. No token is overwritten before it is read, so a ring needs no spare room."""

    def encode(self, storage: Storage, tokens: Parts) -> list[Encoded]:
        """The codes that `write` would give to rounded tokens `[batch, tokens, heads, dim]`."""
        return [basis.encode(x) for basis, x in zip(storage.bases, tokens)]

    def decoded(self, storage: Storage, tokens: Parts) -> Parts:
        """What those codes would give."""
        each = zip(storage.bases, self.encode(storage, tokens))
        return tuple(basis.leave(decode(basis.format, encoded)) for basis, encoded in each)

    def attend_with_own(self, storage: Storage, call: Call, own: Own, early: Own | None) -> Attended:
        """`attend`, and the call's own tokens under its mask. Any `early` tokens come before those, unmasked."""
        bare = dataclasses.replace(call, q=call.q.astype(jnp.float32), tokens=None, mask=None, wants_lse=True)
        return masks.with_own_tokens(storage.layout, call, self.attend(storage, bare), own, early)

    def _attend_only(self, storage: Storage, call: Call, early: Own | None = None) -> Attended:
        """A row that has `early` tokens meets those in place of what it has stored."""
        if call.tokens is None:
            return self.attend(storage, call)
        own = Own.of(storage, call.by_segment(call.tokens), call.slots, self.decoded)
        return self.attend_with_own(
            storage if early is None else storage.emptied(early.slots[:, 0] >= 0), call, own, early
        )


def marked(attended: Attended, storage: Storage, call: Call) -> Attended:
    """With zeros for padding, and NaN for the rows that have a fault."""
    segments = call.segments
    has_failed = segments.faults != 0
    if storage.watch is not None:
        has_failed |= segments.of_rows(is_ruined(storage.watch))

    def mark(x: Array, padding: float) -> Array:
        return where_rows(call.offsets < 0, padding, where_rows(call.per_token(has_failed), jnp.nan, x))

    return Attended(mark(attended.out, 0), mark(attended.lse, -jnp.inf) if call.wants_lse else None)


def loadable(x: Array) -> Array:
    """In a dtype that a kernel can widen."""
    return x if x.dtype.name in DTYPES else x.astype(jnp.float32)
