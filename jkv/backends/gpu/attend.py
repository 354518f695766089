"""Launches attention over the codes, split over the KV length so that a short batch fills the GPU."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jkv.arrays import ceil_div
from jkv.backends.base import one_by_one
from jkv.backends.gpu import chip, vectors
from jkv.backends.gpu.flash import Inputs, Split, padded, shared_bytes
from jkv.backends.gpu.matrices import COLUMNS, ROWS
from jkv.backends.gpu.tiles import as_rows
from jkv.backends.interface import Partial, Queries
from jkv.state.addressing import rows_of
from jkv.state.cache import KVCache
from jkv.state.layout import Layout
from jkv.state.record import Record

_SPLIT_TILES = 4  # the least that is worth a thread block
_STAGE_BYTES = 32 * 2**10  # of tiles in flight
_MOST_BLOCKS = 4  # that a multiprocessor has registers for


class Blocking(NamedTuple):
    width: int  # queries
    stages: int
    together: int  # thread blocks on a multiprocessor; 0 if one does not fit


def blocking(record: Record, queries: int) -> Blocking:
    """The widest and deepest that fits. One stage leaves copies no time to arrive, so it comes last."""
    gpu, is_light = chip.current(), record.values.dim <= 128 and record.values.format.dtype == jnp.bfloat16
    widths = [width for width in (32, 16)[not is_light :] if width < 2 * queries]  # as far as the registers go
    depths = [max(2, min(6, _STAGE_BYTES // (4 * record.words * ROWS))), 1] if gpu.has_tma else []
    choices = [(width, stages) for stages in (*depths, 0) for width in (*widths, COLUMNS)]
    options = [Blocking(*each, min(_MOST_BLOCKS, gpu.blocks_with(shared_bytes(record, *each)))) for each in choices]
    return next((each for each in options if each.together), options[-1])


def attend(cache: KVCache, queries: Queries) -> Partial:
    """`[batch, heads, splits, queries, ...]` in the basis of the codes, with the queries and the dim padded."""
    rows, several = rows_of(cache), queries.positions.shape[1] > 1
    ranges = rows.all().coded_range(queries.for_each(queries.positions)) if several else None
    inputs = Inputs(
        rows=rows,
        codes=as_rows(cache._codes),
        vectors=vectors.loadable(queries.vectors),
        ends=queries.ends,
        ranges=ranges,
        scale=queries.scale.reshape(1),
        softcap=None if queries.softcap is None else queries.softcap.reshape(1),
        calibration=cache._calibration,
        signs=vectors.signs_for(cache._layout.record),
    )
    return _launch(cache._layout, inputs)


@one_by_one
def _launch(layout: Layout, inputs: Inputs) -> Partial:
    batch, heads, count, _ = inputs.vectors.shape
    width, stages, together = blocking(layout.record, count)
    groups = ceil_div(count, width)
    # All thread blocks should run at once, since a second wave would take as long as the first.
    wanted = chip.current().multiprocessors * together // (batch * heads * groups)
    splits = max(1, min(wanted, layout.most_visits // _SPLIT_TILES))
    ranges = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, -count % width))), inputs.ranges)
    shapes = ((batch, heads, splits, groups * width, *rest) for rest in ([padded(layout.record.values)], [], []))
    return chip.launch(
        "jkv_attend",
        {"group": groups, "split": splits, "head": heads, "row": batch},
        lambda inputs, outputs: Split.run(inputs, outputs, width, stages),
        inputs._replace(ranges=ranges),
        Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)),
    )
