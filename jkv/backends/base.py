"""What a back end is."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array

from jkv.arrays import standard_promotion
from jkv.backends.interface import Partial, Queries, Unquantized
from jkv.cache.layout import Layout
from jkv.cache.record import Part, Parts
from jkv.cache.storage import Storage
from jkv.encodings import Encoded
from jkv.spec.calibration import Calibration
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

    def encode(self, part: Part, x: Array, calibration: Calibration | None) -> Encoded:
        """Of rounded vectors `[batch, tokens, heads, dim]` in the true basis."""
        return part.basis(calibration).encode(x)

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

    def decodes_in_kernels(self, layout: Layout) -> bool:
        """Whether a step of one token is a `write` and then `attend_newest`."""
        return False

    def attend_newest(self, storage: Storage, queries: Queries) -> tuple[Partial, Storage]:
        """For the token that each row has just written, perhaps with padding after its queries. Samples the noise."""
        raise NotImplementedError


def one_by_one(kernel: Callable[..., Result]) -> Callable[..., Result]:
    """Makes `vmap` loop over a kernel, whose own batching rule knows nothing of its copies."""

    @functools.wraps(kernel)
    def run(static: Any, *arguments: Any) -> Result:
        return jax.custom_batching.sequential_vmap(standard_promotion(functools.partial(kernel, static)))(*arguments)

    return run
