"""What a back end is."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jkv.backends.interface import Floats, Partial, Queries, Visits, Writes
from jkv.backends.partial import with_floats
from jkv.calibration import Calibration
from jkv.encodings import Encoded
from jkv.state.layout import Layout
from jkv.state.reach import Reach
from jkv.state.record import Part, Parts

Result = TypeVar("Result")


class Backend(abc.ABC):
    """Encodes, decodes and attends to the `codes`, which are `[..., heads, record words, 1, tile]`.

    A tile's id is its flat index in the leading axes. They come unmerged: on a CPU, a reshape would copy the cache.
    """

    @abc.abstractmethod
    def tile(self, reach: Reach, page_size: int) -> int:
        """How many tokens a tile holds. `page_size` is 0 for contiguous rows."""

    @abc.abstractmethod
    def unsupported(self, layout: Layout, device: Any) -> str | None:
        """Why this back end cannot run such a cache on that device, if it cannot."""

    def encode(self, part: Part, x: Array, calibration: Calibration | None) -> Encoded:
        """Of vectors `[blocks, tokens, heads, dim]` in the true basis."""
        return part.basis(calibration).encode(x)

    @abc.abstractmethod
    def write(self, layout: Layout, codes: Array, writes: Writes) -> Array:
        """Encodes the tokens into the codes."""

    @abc.abstractmethod
    def read(self, layout: Layout, codes: Array, tiles: Array) -> Parts:
        """Decodes the listed tiles to `[tiles, heads, tile, dim]`, in the basis of the codes."""

    @abc.abstractmethod
    def attend(self, layout: Layout, codes: Array, queries: Queries, visits: Visits) -> Partial:
        """Each block's attention over its tiles, in the basis of the codes."""

    def step(
        self, layout: Layout, codes: Array, queries: Queries, visits: Visits, floats: Floats, writes: Writes | None
    ) -> tuple[Partial, Array]:
        """Attention over codes and floats in the true basis, and the codes with `writes` made afterwards.

        A back end may fuse all this into one kernel.
        """
        coded = self.attend(layout, codes, queries, visits)
        if writes is not None:
            coded, codes = self.write_after(coded, layout, codes, writes)
        weighted = layout.record.values.basis(floats.calibration).leave(coded.weighted, coded.total[..., None])
        return with_floats(coded._replace(weighted=weighted), floats, queries.softcap), codes

    def write_after(self, read: Partial, layout: Layout, codes: Array, writes: Writes) -> tuple[Partial, Array]:
        """Unless XLA knows that the reads come first, it writes into a copy of the cache."""
        read, codes = lax.optimization_barrier((read, codes))
        # On a CPU, XLA drops the barrier too early, so the order needs real data too.
        return read, self.write(layout, codes, writes._replace(start=writes.start + zero_after(read.total)))


def zero_after(x: Array) -> Array:
    """A zero for each entry of the first axis, which XLA cannot know before it has computed `x`."""
    return (x.reshape(len(x), -1)[:, 0] < -math.inf).astype("int32")


def one_by_one(kernel: Callable[..., Result]) -> Callable[..., Result]:
    """Makes `vmap` loop over a kernel, whose own batching rule knows nothing of its copies."""

    @functools.wraps(kernel)
    def run(static: Any, *arguments: Any) -> Result:
        return jax.custom_batching.sequential_vmap(functools.partial(kernel, static))(*arguments)

    return run
