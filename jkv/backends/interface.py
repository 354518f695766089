"""What the operations ask of a back end. Vectors are float32, and in the basis of the codes unless said."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import config

from jkv.state.cache import Tokens
from jkv.state.layout import KERNEL_TILE, Layout

# The most tokens that a back end gets in one call; longer calls are scanned in chunks.
CHUNK = KERNEL_TILE
# The score of a masked token. Finite, so that a query that sees nothing computes no NaN.
MASKED = -1e38


class Writes(NamedTuple):
    """Up to `CHUNK` new tokens for each row, at consecutive positions from `start`."""

    keys: Array  # [batch, tokens, heads, dim]
    values: Array
    direction: Array | None  # [heads, dim], for the keys' encoder
    start: Array  # [batch]
    tiles: Array  # [batch, tokens]; -1 for a token that is not stored


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Queries:
    """A score is `vector . key + bias`, then capped. A query sees `layout.in_range(t, low, high)`."""

    vectors: Array  # [batch, heads, queries, dim]
    bias: Array  # [batch, heads, queries]
    low: Array  # [batch, queries]
    high: Array
    softcap: Array | None
    tokens: int = dataclasses.field(metadata={"static": True})  # the positions that they stand at


class Visits(NamedTuple):
    """The tiles that a row's queries need: its kept tiles, then those from `skip` tiles further on."""

    tiles: Array  # [batch, most visits], all in bounds
    needed: Array  # [batch]: how many of them
    skip: Array
    low: Array  # the range that any of the row's queries sees
    high: Array


class Floats(NamedTuple):
    """What the queries see besides codes, in the true basis: exact tokens, their own chunk, and sinks."""

    queries: Array  # [batch, heads, queries, dim], scaled
    keys: Array  # [batch, heads, tokens, dim]
    values: Array
    seen: Array  # [batch, queries, tokens]
    sinks: Array | None  # [batch, heads, queries]


class Backend(Protocol):
    def unsupported(self, layout: Layout) -> str | None:
        """Why this back end cannot run such a cache, if it cannot."""

    def write(self, layout: Layout, codes: Array, writes: Writes) -> Array:
        """Encodes the tokens into the codes."""

    def read(self, layout: Layout, codes: Array, tiles: Array) -> Tokens:
        """Decodes the listed tiles to `[tiles, heads, tile, dim]`."""

    def attend(
        self, layout: Layout, codes: Array, queries: Queries, visits: Visits, floats: Floats, writes: Writes | None
    ) -> tuple[Array, Array]:
        """The output `[batch, heads, queries, dim]` in the true basis, and the codes with `writes` made afterwards."""


def is_coded(layout: Layout, positions: Any, low: Any, high: Any) -> Any:
    """Whether each position is seen, and seen as a code."""
    seen = layout.in_range(positions, low, high)
    return seen & (positions >= layout.exact.first) if layout.exact.first else seen


def capped(scores: Any, softcap: Any) -> Any:
    return scores if softcap is None else jnp.tanh(scores * (1 / softcap)) * softcap


def landings(writes: Writes) -> Array:
    """`[batch, 2, 4]`: the two kernel tiles that a row's tokens may land in.

    For each: its id, the lanes `[low, high)` to fill, and the lane of the row's first new token.
    """
    start, count = writes.start % KERNEL_TILE, (writes.tiles >= 0).sum(1, dtype=jnp.int32)
    last = jnp.take_along_axis(writes.tiles, jnp.maximum(count - 1, 0)[:, None], 1)[:, 0]
    first_tile = [jnp.maximum(writes.tiles[:, 0], 0), start, jnp.minimum(start + count, KERNEL_TILE), start]
    second_tile = [jnp.maximum(last, 0), 0 * start, start + count - KERNEL_TILE, start]
    return jnp.stack(first_tile + second_tile, 1).reshape(-1, 2, 4)


def is_interpreted() -> bool:
    """Whether a kernel is being traced for an interpreter, TPU or GPU. JAX has no public way to ask."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def write_after(out: Array, write: Callable[..., Array], layout: Layout, codes: Array, writes: Writes | None) -> Any:
    """`(out, codes)`. Unless XLA knows that the reads behind `out` come first, it writes into a copy."""
    if writes is None:
        return out, codes
    out, codes = jax.lax.optimization_barrier((out, codes))
    return out, write(layout, codes, writes)


def one_by_one(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` loop over a kernel, whose own batching rule knows nothing of its copies."""

    @functools.wraps(kernel)
    def run(layout: Layout, *arguments: Any) -> Any:
        return jax.custom_batching.sequential_vmap(functools.partial(kernel, layout))(*arguments)

    return run


def kernel_limits(layout: Layout) -> str | None:
    """What neither kind of Pallas kernel can do."""
    for part in (layout.record.keys, layout.record.values):
        if not part.format.encoding.runs_in_kernels:
            return f"its kernels cannot decode {part.format}"
    if layout.page_size and layout.page_size % KERNEL_TILE:
        return f"its kernels need a page_size that is a multiple of {KERNEL_TILE}, got {layout.page_size}"
    return None
