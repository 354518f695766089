"""What a back end is."""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkv.arrays import pick, where_rows, zero_after
from jkv.backends import floats, learn
from jkv.backends.floats import Own
from jkv.backends.interface import Attended, Call, flat
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.spec.format import DTYPES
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
        if call.q is None:
            return None, self.write(storage, call)
        attended, own = self._attend_only(storage, call)
        if call.writes:
            after = zero_after(call.by_segment(attended.out))  # the write then waits for those reads, and is in place
            storage = self.write(storage, call.having(first=call.segments.first + after))
        else:
            storage = learn.observe(storage, call, (lambda: flat(own.decoded)) if own and own.decoded else None)
        return marked(attended, storage, call), storage

    @abc.abstractmethod
    def write(self, storage: Storage, call: Call) -> Storage:
        """Learns from the tokens and any queries, writes the codes and the exact copies, and counts them."""

    @abc.abstractmethod
    def attend(self, storage: Storage, call: Call) -> Attended:
        """Attention over the stored tokens and the sinks, for a call without tokens. Padding may get anything."""

    @abc.abstractmethod
    def attend_and_write(self, storage: Storage, call: Call) -> tuple[Attended, Storage]:
        """The whole of the usual step. No token is overwritten before it is read, so a ring needs no spare room."""

    def decoded(self, storage: Storage, call: Call) -> Parts:
        """What the codes that `write` would make give back, for a call that completes no stored token's sample."""
        each = zip(learn.learn(storage, call).bases, storage.layout.record.rounded(call.tokens))
        return tuple(basis.decode(basis.encode(x)) for basis, x in each)

    def attend_with_own(self, storage: Storage, call: Call, own: Own, early: Own | None) -> Attended:
        """`attend`, and the call's own tokens under its mask. Any `early` tokens come before those, unmasked."""
        bare = dataclasses.replace(call, q=call.q.astype(jnp.float32), tokens=None, mask=None, wants_lse=True)
        return floats.with_own_tokens(storage.layout, call, self.attend(storage, bare), own, early)

    def _attend_only(self, storage: Storage, call: Call) -> tuple[Attended, Own | None]:
        """Stored tokens that the write would encode again are met as they would then be."""
        if call.tokens is None:
            return self.attend(storage, call), None
        layout, stored = storage.layout, max(storage.layout.sample_size - 1, 0)
        own, early = Own(layout.record.rounded(call.by_segment(call.tokens)), None, call.slots), None
        if stored and call.width + stored > layout.exact.recent:
            longer, back = learn.from_sample_start(storage, call, call.width + stored)
            tokens, decoded = longer.by_segment((longer.tokens, self.decoded(storage, longer)))
            whole = Own(tokens, decoded, longer.slots)
            index, early = jnp.arange(call.width) + back[:, None], jax.tree.map(lambda x: x[:, :stored], whole)
            own = own._replace(decoded=jax.tree.map(lambda x: pick(x, index), whole.decoded))
            early = early._replace(slots=jnp.where(jnp.arange(stored) < back[:, None], early.slots, -1))
            storage = storage.shortened(back)
        elif Own.shows_codes(layout, call.width):
            own = own._replace(decoded=call.by_segment(self.decoded(storage, call)))
        return self.attend_with_own(storage, call, own, early), own


def marked(attended: Attended, storage: Storage, call: Call) -> Attended:
    """With zeros for padding, and NaN for the rows that have a fault."""
    segments = call.segments
    has_failed = segments.faults != 0
    if storage.layout.can_be_too_noisy:
        has_failed |= segments.of_rows(storage.calibration.is_too_noisy)

    def mark(x: Array, padding: float) -> Array:
        return where_rows(call.offsets < 0, padding, where_rows(call.per_token(has_failed), jnp.nan, x))

    return Attended(mark(attended.out, 0), mark(attended.lse, -jnp.inf) if call.wants_lse else None)


def loadable(x: Array) -> Array:
    """In a dtype that a kernel can widen."""
    return x if x.dtype.name in DTYPES else x.astype(jnp.float32)
