"""What a back end is."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkv.arrays import standard_promotion
from jkv.backends.interface import Own, Partial, Queries, Sight, Target, Unquantized
from jkv.backends.watch import Fresh, learn, observe
from jkv.cache.layout import Layout
from jkv.cache.record import Parts
from jkv.cache.storage import Storage
from jkv.encodings import Encoded
from jkv.spec.format import DTYPES, decode
from jkv.spec.reach import Reach

Result = TypeVar("Result")


class Backend(abc.ABC):
    """Encodes, decodes and attends to one device's rows, a chunk at a time. It trusts that they have no fault."""

    @abc.abstractmethod
    def tile(self, reach: Reach, page_size: int) -> int:
        """How many tokens a tile holds. `page_size` is 0 for contiguous rows."""

    @abc.abstractmethod
    def unsupported(self, layout: Layout) -> str | None:
        """Why this back end cannot run such a cache, if it cannot."""

    def runs_on(self, layout: Layout, target: Target) -> bool:
        """Whether a program gets this back end's own code. If not, XLA stands in."""
        return True

    def encode(self, storage: Storage, tokens: Parts) -> list[Encoded]:
        """The codes that `write` would give to rounded tokens `[batch, tokens, heads, dim]`."""
        return [basis.encode(x) for basis, x in zip(storage.bases, tokens)]

    @abc.abstractmethod
    def write(self, storage: Storage, tokens: Parts, slots: Array) -> Storage:
        """Rounds tokens `[batch, tokens, heads, dim]`, writes their codes and exact copies, and counts them.

        A row's slots are consecutive from its next one on, and then -1 for padding.
        """

    @abc.abstractmethod
    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        """Decodes the listed tiles to `[tiles, heads, tile, dim]`, in the basis of the codes."""

    @abc.abstractmethod
    def attend(self, storage: Storage, queries: Queries, own: Sequence[Unquantized]) -> Partial:
        """Attention over the codes, the exact tokens, the call's `own` tokens and the sinks."""

    def step(self, storage: Storage, queries: Queries, tokens: Parts, slots: Array) -> tuple[Partial, Storage]:
        """`write` and `attend` together, for queries whose sight takes in the new tokens.

        The queries meet those as floats, and the write comes last. So a ring needs no room beyond its window.
        """
        layout, sight, new = storage.layout, Sight(*(x[..., None] for x in queries.sight)), slots[:, None]
        seen = (new >= 0) & layout.in_range(new, sight.low, sight.end)
        own = self.own(storage, tokens, slots).as_seen(layout, seen, sight.sees_copy(layout, new))
        # Unless XLA knows that the reads come first, the write goes into a copy of the cache.
        whole, storage = lax.optimization_barrier((self.attend(storage, queries.before(storage.ends), own), storage))
        return whole, self.write(storage, tokens, slots + zero_after(whole.total)[:, None])

    def watch(self, storage: Storage, fresh: Fresh) -> Storage:
        """Learns from a call's tokens and rates their noise, before they are written."""
        return observe(learn(storage, fresh, self.write) if storage.layout.sample_size else storage, fresh)

    def own(self, storage: Storage, tokens: Parts, slots: Array) -> Own:
        layout, tokens = storage.layout, storage.layout.record.rounded(tokens)
        if not layout.is_lossy or slots.shape[1] <= layout.exact.recent:
            return Own(tokens, None, slots)
        return Own(tokens, self.decoded(storage, tokens), slots)

    def decoded(self, storage: Storage, tokens: Parts) -> Parts:
        """What the codes of some rounded tokens would give."""
        each = zip(storage.bases, self.encode(storage, tokens))
        return tuple(basis.leave(decode(basis.format, encoded)) for basis, encoded in each)


def zero_after(read: Array) -> Array:
    """A zero for each row, which XLA cannot know before it has computed `read`. On a CPU, a barrier is not enough."""
    return (read.reshape(len(read), -1)[:, 0] < -jnp.inf).astype(jnp.int32)


def loadable(x: Array) -> Array:
    """In a dtype that a kernel can widen."""
    return x if x.dtype.name in DTYPES else x.astype(jnp.float32)


def one_by_one(kernel: Callable[..., Result]) -> Callable[..., Result]:
    """Makes `vmap` loop over a kernel, whose own batching rule knows nothing of its copies."""

    @functools.wraps(kernel)
    def run(static: Any, *arguments: Any) -> Result:
        return jax.custom_batching.sequential_vmap(standard_promotion(functools.partial(kernel, static)))(*arguments)

    return run
