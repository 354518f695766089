"""What the TPU kernels declare in VMEM and SMEM. Neither the interpreter nor the layout passes know of any limit."""

import math

import jax
import numpy as np
import pytest

import jkv
from benchmarks.chips import step_shapes
from jkv.backends import layout_for
from jkv.backends.tpu import grid
from jkv.cache.addressing import Rows
from jkv.cache.kvcache import Counters
from jkv.cache.pages import entries
from tests.backends.compiled import launches
from tests.support import make_spec, refused

MIB = 2**20


def step_launches(cache, *tokens):
    found = [launch for _, launch in launches(jax.jit(jkv.attend).trace(cache, *tokens[: 3 - cache.spec.latent]).jaxpr)]
    assert len(found) == 3
    return found


def declared(launch):
    """The bytes of VMEM and of SMEM. Inputs and outputs have two buffers, and VMEM holds whole registers."""
    grid, references = launch["grid_mapping"], launch["jaxpr"].invars
    blocks, total = references[grid.slice_block_ops], {"vmem": 0, "smem": 0}
    for reference in references:
        shape, space = reference.aval.shape, str(reference.aval.memory_space).lower()
        if space in ("any", "semaphore_mem"):
            continue
        if space != "smem":
            *lead, rows, lanes = shape
            space, shape = "vmem", (*lead, 1 if rows == 1 else math.ceil(rows / 8) * 8, math.ceil(lanes / 128) * 128)
        total[space] += math.prod(shape) * reference.aval.dtype.itemsize * (1 + (reference in blocks))
    return total["vmem"], total["smem"]


def on_chip(kind):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


@pytest.mark.parametrize(
    ("spec", "tokens"),
    [
        (make_spec(jkv.Window(384), "8bit", heads=28, dim=128, exact=jkv.Exact(4, 124)), 2),
        (make_spec(jkv.Full(8192), "dense", "bfloat16", heads=8, dim=128), 1),
        (make_spec(jkv.Full(8192), "8bit", "bfloat16", dim=576, value_dim=512, latent=True), 128),
    ],
    ids=["many floats", "many tiles", "latent"],
)
def test_the_kernels_fit_the_vmem_of_a_v4(spec, tokens):
    with on_chip("TPU v4"):
        for launch in step_launches(*step_shapes(spec, "tpu", tokens=tokens)):
            assert MIB / 8 < declared(launch)[0] <= 12 * MIB
            assert launch["compiler_params"].vmem_limit_bytes == 16 * MIB


def test_vectors_too_long_for_a_chips_vmem_are_refused():
    spec = make_spec(jkv.Full(8192), "8bit", dim=768)
    with on_chip("TPU v4"), refused("16 MiB of VMEM", "backend"):
        jkv.plan(spec, 1, backend="tpu")
    with on_chip("TPU v6e"):
        assert jkv.plan(spec, 1, backend="tpu").total_bytes and grid.vmem_limit() == 32 * MIB


@pytest.mark.parametrize(("retention", "most"), [(jkv.Window(4096, keep=4), 1024), (jkv.Full(2**22), 0.51 * MIB)])
def test_smem_holds_only_the_columns_that_a_row_visits(retention, most):
    spec = make_spec(retention)

    def wide():
        cache = jkv.init_paged(spec, 4, num_pages=8, backend="tpu")
        return jkv.set_pages(cache, np.full((4, 2**16), -1))

    assert 0 < max(declared(x)[1] for x in step_launches(jax.eval_shape(wide), *step_shapes(spec, "tpu")[1:])) <= most


def test_a_row_with_too_many_pages_for_smem_is_refused():
    spec = make_spec(jkv.Full(2**23))
    with refused("32768 pages of a row in SMEM, not 65536; raise page_size", "backend"):
        jkv.init_paged(spec, 1, num_pages=1, backend="tpu")
    assert jkv.init_paged(spec, 1, num_pages=1, page_size=256, backend="tpu").backend == "tpu"


@pytest.mark.parametrize(("keep", "page_size"), [(0, 128), (2, 256), (300, 256), (130, 384)])
def test_the_visited_columns_hold_every_page_of_a_window(keep, page_size):
    layout = layout_for(make_spec(jkv.Window(300, keep=keep)), "tpu", None, page_size)

    @jax.jit
    def pages(lengths):
        """For each visit of each row: whether it is made, its page by the whole table, and by the visited columns."""
        table = np.tile(np.arange(20, dtype=np.int32), (len(lengths), 1))
        counters, query = Counters(lengths, *[0 * lengths] * 3), lengths[:, None] - 1
        rows = Rows(layout, 20 * layout.page_tiles, counters, None, table).all()
        skip, turns = layout.skipped_tiles(layout.first_visible(query)), np.arange(layout.most_visits, dtype=np.int32)
        page = rows.visited(turns, skip) // layout.page_tiles  # which is also its column
        held = grid.visited_columns(table, rows, skip)
        return (
            turns + skip * (turns >= layout.keep_tiles) <= query // layout.tile,
            page,
            entries(held, grid.among_visited(layout, page, skip)),
        )

    is_made, expected, found = map(np.asarray, pages(np.arange(1, 2000, dtype=np.int32)))
    np.testing.assert_array_equal(found[is_made], expected[is_made])
