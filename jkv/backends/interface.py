"""What the operations and the back ends hand each other. Vectors are float32.

A back end knows nothing of rows, rings or pages. It gets a list of blocks of queries, and for each block a list of
tiles. The blocks are the leading axis of every array here.
"""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from jkv.calibration import Basis, Calibration
from jkv.state.layout import Layout
from jkv.state.record import Parts

# The most tokens that a block has; longer calls run in chunks.
CHUNK = 128


class Writes(NamedTuple):
    """New tokens at consecutive positions from `start`, in the true basis."""

    tokens: Parts  # [blocks, tokens, heads, dim]
    calibration: Calibration | None  # [blocks, 1, heads, dim]
    start: Array  # [blocks]
    tiles: Array  # [blocks, tokens]; -1 for a token that is not stored

    def bases(self, layout: Layout) -> list[Basis]:
        return [part.basis(self.calibration) for part in layout.record.parts]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Queries:
    """In the basis of the codes. `scores.py` says how these make a score, and which tokens a query sees."""

    vectors: Parts  # [blocks, heads, queries, dim], for each part of a key
    bias: Array  # [blocks, heads, queries]
    low: Array  # [blocks, queries]
    high: Array
    softcap: Array | None
    tokens: int = dataclasses.field(metadata={"static": True})  # how many positions a block's queries stand at


class Visits(NamedTuple):
    """The tiles that a block needs: its row's kept tiles, then those from `skip` tiles further on."""

    tiles: Array  # [blocks, most visits], all in bounds
    needed: Array  # [blocks]: how many of them
    skip: Array
    low: Array  # the range that any of the block's queries sees
    high: Array


class Floats(NamedTuple):
    """What the queries see besides codes, in the true basis: exact tokens, the call's own, and sinks."""

    queries: Array  # [blocks, heads, queries, dim], scaled
    keys: Array  # [blocks, heads, tokens, dim]
    values: Array
    seen: Array  # [blocks, queries, tokens]
    sinks: Array | None = None  # [blocks, heads, queries]
    calibration: Calibration | None = None  # [blocks, heads, 1, dim]: that of the coded keys


class Partial(NamedTuple):
    """Attention over some of the tokens: `weighted / total`, with weights `exp(score - peak)`."""

    weighted: Array  # [blocks, heads, queries, dim]
    total: Array  # [blocks, heads, queries]
    peak: Array
