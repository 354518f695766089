"""Launches attention over the codes, split over the KV length so that a short batch fills the GPU."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jkv.arrays import ceil_div
from jkv.backends.base import loadable, one_by_one
from jkv.backends.gpu import chip
from jkv.backends.gpu.flash import Inputs, Split, padded, shared_memory
from jkv.backends.gpu.matrices import COLUMNS, ROWS
from jkv.backends.gpu.splits import Splits
from jkv.backends.gpu.tiles import as_rows
from jkv.backends.gpu.vectors import signs_for
from jkv.backends.interface import Partial, Queries
from jkv.cache.layout import Layout
from jkv.cache.record import Record
from jkv.cache.storage import Storage
from jkv.encodings import TurboQuantPolar

_STAGE_BYTES = 32 * 2**10  # of tiles in flight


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
    most = _blocks_with_registers(record)
    options = [Blocking(*each, min(most, gpu.blocks_with(shared_memory(record, *each)))) for each in choices]
    return next((each for each in options if each.together), options[-1])


def _blocks_with_registers(record: Record) -> int:
    """How many a multiprocessor has registers for in a decode step. `benchmarks.compilers` compares it with ptxas."""
    if any(part.dim > 128 for part in record.parts) or record.values.format.dtype != jnp.bfloat16:
        return 2
    is_plain = (
        len(part.fields) == 1 and not isinstance(part.format.encoding, TurboQuantPolar) for part in record.parts
    )
    return 4 if all(is_plain) else 3


def splits_for(layout: Layout, queries: Queries, *, even: bool) -> Splits:
    batch, heads, count, _ = queries.vectors.shape
    width, _, together = blocking(layout.record, count)
    room = chip.current().multiprocessors * together // (heads * ceil_div(count, width))
    return Splits.of(layout, batch, room, even=even)


def attend(storage: Storage, queries: Queries, splits: Splits) -> Partial:
    """`[splits, heads, queries, ...]` in the basis of the codes, with the queries and the dim padded."""
    inputs = Inputs(
        rows=dataclasses.replace(storage.rows, counters=None),
        codes=as_rows(storage.codes),
        vectors=loadable(queries.vectors),
        sight=queries.of_rows._replace(end=None),
        ranges=queries.coded_ranges if queries.tokens > 1 else None,
        scale=queries.scale.reshape(1),
        softcap=None if queries.softcap is None else queries.softcap.reshape(1),
        calibration=storage.calibration,
        signs=signs_for(storage.layout.record),
    )
    return _launch((storage.layout, splits), inputs)


@one_by_one
def _launch(static: tuple[Layout, Splits], inputs: Inputs) -> Partial:
    (layout, splits), (_, heads, count, _) = static, inputs.vectors.shape
    width, stages, _ = blocking(layout.record, count)
    groups = ceil_div(count, width)
    ranges = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, -count % width))), inputs.ranges)
    shapes = ((splits.size, heads, groups * width, *rest) for rest in ([padded(layout.record.values)], [], []))
    return chip.launch(
        "jkv_attend",
        {"group": groups, "head": heads, "split": splits.size},
        functools.partial(Split.run, splits),
        inputs._replace(ranges=ranges),
        Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)),
        shared_memory(layout.record, width, stages),
    )
