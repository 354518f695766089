"""What the operations and the back ends hand each other. The vectors that cross over are in the true basis."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkv.errors import MAX_LENGTH
from jkv.state.record import Parts

# The most tokens of a row that a back end gets at once; longer calls run in chunks.
CHUNK = 128


class Partial(NamedTuple):
    """Attention over some of the tokens: `weighted / total`, with weights `exp(score - peak)`."""

    weighted: Any  # [batch, heads, queries, dim]
    total: Any  # [batch, heads, queries]
    peak: Any


class Queries(NamedTuple):
    """The queries of each KV head lie side by side, token after token."""

    vectors: Array  # [batch, heads, tokens * group, dim], in the caller's dtype and not yet scaled
    positions: Array  # [batch, tokens]; -1 for padding
    scale: Array
    softcap: Array | None
    sinks: Array | None  # [heads, tokens * group]

    @property
    def scaled(self) -> Array:
        return self.vectors.astype(jnp.float32) * self.scale

    @property
    def ends(self) -> tuple[Array, Array]:
        """Each row's earliest and latest position."""
        if self.positions.shape[1] == 1:
            return self.positions[:, 0], self.positions[:, 0]
        return jnp.where(self.positions >= 0, self.positions, MAX_LENGTH).min(1), self.positions.max(1)

    def unpadded(self, result: Partial) -> Partial:
        """Without the rows that a kernel has added after the queries."""
        return Partial(*(x[:, :, : self.vectors.shape[2]] for x in result))

    def for_each(self, per_token: Array) -> Array:
        """From `[batch, tokens, ...]` to `[batch, queries, ...]`."""
        return per_token.repeat(self.vectors.shape[2] // self.positions.shape[1], 1)


class Unquantized(NamedTuple):
    """Tokens that queries see as float32."""

    tokens: Parts  # [batch, tokens, heads, dim]
    seen: Array  # [batch, query tokens, tokens]
