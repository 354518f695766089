"""`attend_packed` gives what `attend` gives."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from tests.model import Model
from tests.support import (
    COLLECTIVES,
    assert_close,
    assert_reads_like,
    assert_same,
    compilations,
    held,
    make_spec,
    numbered,
    random_qkv,
    refused,
)

SPEC = make_spec(jkv.Window(20, keep=1), "4bit")


def assert_packs_like(cache, model, rng, counts, total, step=jkv.attend_packed, layer=None, **options):
    padded, valid = random_qkv(rng, cache.spec, len(counts), max(counts)), np.arange(max(counts)) < np.c_[counts]
    filler = ((0, total - sum(counts)), (0, 0), (0, 0))
    q, k, v = [*(np.pad(x[valid], filler, constant_values=np.nan) for x in padded), None][:3]
    out, cache = step(cache, q, k, v, np.cumsum([0, *counts]), layer=layer, **options)
    assert_close(out, np.pad(model.attend(*padded, valid=valid, **options)[valid], filler), cache.spec, tipped=0.02)
    return cache


@pytest.mark.slow
def test_prefill_drafts_and_decoding_share_a_call(backend):
    rng, model, cache = np.random.default_rng(0), Model(SPEC, 4), jkv.init(SPEC, 4, backend=backend)
    for counts in ([20, 0, 5, 1], [1, 1, 1, 27]):
        cache = assert_packs_like(cache, model, rng, counts, 32, softcap=8.0, sinks=[0.0, 1.0])
    assert_reads_like(cache, model)


@pytest.mark.parametrize(
    "spec",
    [
        make_spec(jkv.Full(512), "fp8", "bfloat16", heads=2),
        make_spec(jkv.Chunked(50), "4bit", dim=48, value_dim=32, latent=True),
    ],
    ids=["full", "latent"],
)
@pytest.mark.slow
def test_one_compilation_serves_every_mix_over_pages(spec):
    rng, model, step = np.random.default_rng(0), Model(spec, 40, False), jax.jit(jkv.attend_packed)
    cache = jkv.init_paged(spec, 40, num_pages=320, page_size=64, max_length=512)
    cache = jkv.set_pages(cache, rng.permutation(320).reshape(40, 8))
    cache = assert_packs_like(cache, model, rng, [1] * 39 + [150], 200, step)
    with compilations() as events:
        for counts in ([4] * 40, [0] * 38 + [60, 140], [1] * 40):
            cache = assert_packs_like(cache, model, rng, counts, 200, step)
    assert not [event for event in events if "packed" in str(event)]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.slow
def test_a_placed_stack():
    spec, rng = dataclasses.replace(SPEC, num_kv_heads=2), np.random.default_rng(0)
    placement, model = jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model"), Model(spec, 4)
    stack = jax.tree.map(lambda x: jnp.stack([x, x]), jkv.init(spec, 4, placement=placement))
    for counts in ([20, 0, 5, 1], [1, 1, 1, 27]):
        stack = assert_packs_like(stack, model, rng, counts, 32, layer=1)
    assert stack.lengths.tolist() == [[0] * 4, [21, 1, 6, 28]]


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.slow
def test_tokens_that_are_split_over_batch_shards_stay_there():
    cache = jkv.init(make_spec(jkv.Full(4)), 4, placement=jkv.Placement(jax.make_mesh((2,), ("data",)), "data"))
    tokens, starts = [x[0] for x in numbered([1, 3, 5, 0, 7, 9, 11, 13])], np.int32([[0, 2, 3], [0, 1, 4]])
    tokens = jax.device_put(tokens, jax.NamedSharding(cache.placement.mesh, jax.P("data")))
    step = jax.jit(jkv.attend_packed).lower(cache, *tokens, starts, rows=(rows := np.int32([[1, 0], [2, 3]]))).compile()
    out, after = step(cache, *tokens, starts, rows=rows)
    assert np.asarray(out)[:, 0, 0].tolist() == [1, 2, 5, 0, 7, 9, 10, 11]
    assert held(after) == [[5], [1, 3], [7], [9, 11, 13]] and not re.search(COLLECTIVES, step.as_text())
    with refused("out of range", "rows"):  # of the other shard
        jkv.attend_packed(cache, *tokens, starts, rows=[[1, 2], [3, -1]])
    with refused("7 tokens do not split"):
        jkv.attend_packed(cache, *(np.asarray(x)[:7] for x in tokens), starts, rows=rows)


@pytest.mark.parametrize("starts", [[0, 5, 3, 6, 8], [0, 1, 2, 3, 9], [-1, 1, 2, 3, 4]])
@pytest.mark.slow
def test_bad_starts_are_a_fault_and_lose_nothing(starts):
    rng = np.random.default_rng(0)
    cache = jkv.update(jkv.init(SPEC, 4), *random_qkv(rng, SPEC, 4, 8)[1:])
    tokens = [x[0] for x in random_qkv(rng, SPEC, 1, 8)]
    with refused("query_starts must not", "query_starts"):
        jkv.attend_packed(cache, *tokens, starts)
    out, flagged = jax.jit(jkv.attend_packed)(cache, *tokens, np.array(starts))
    assert np.isnan(out).all()
    assert_same(jkv.read(flagged), jkv.read(cache))
    with refused("query_starts"):
        jkv.check(flagged)
    assert_same(jkv.resume(flagged), cache)
    with refused("recurrent state"):
        jkv.resume([flagged, jnp.zeros(4)])


def test_rows_come_in_any_order_and_the_others_stay():
    cache, tokens = jkv.init(make_spec(jkv.Full(4)), 3), [x[0] for x in numbered([1, 3, 5, 7, 9])]
    out, cache = jkv.attend_packed(cache, *tokens, [0, 2, 3, 4], rows=[2, -1, 0])
    assert out[:, 0, 0].tolist() == [1, 2, 0, 7, 0] and held(cache) == [[7], [], [1, 3]]
    for rows in ([1, 0, 1], [3, 0, -1]):
        with refused("named twice", "rows"):
            jkv.attend_packed(cache, *tokens, [0, 2, 3, 4], rows=rows)
    out, flagged = jax.jit(jkv.attend_packed)(cache, *tokens, np.int32([0, 2, 3, 4]), rows=np.int32([1, 0, 1]))
    assert np.isnan(out[:, 0, 0]).tolist() == [1, 1, 0, 1, 0] and held(flagged) == [[7, 5], [], [1, 3]]


@pytest.mark.usefixtures("stores_nan")
def test_neighbours_in_the_list_and_in_a_pool_share_no_nan(backend):
    """The rows come out of order, one is not named, and the long one crosses a page and a tile of the list."""
    spec, rng = make_spec(jkv.Full(256), exact=jkv.Exact(1, 4), dim=16), np.random.default_rng(0)
    cache = jkv.set_pages(jkv.init_paged(spec, 4, num_pages=8, backend=backend), rng.permutation(8).reshape(4, 2))
    model, counts, rows = Model(spec, 4, False), np.array([1, 0, 131, 3]), [3, 2, 0]
    padded, valid = random_qkv(rng, spec, 4, 131, group=1), np.arange(131) < counts[:, None]
    expected = model.attend(*padded, valid=valid)
    for x in padded[1:]:
        x[3] = np.nan
    tokens = [np.concatenate([x[row, : counts[row]] for row in rows]) for x in padded]
    out, cache = jax.jit(jkv.attend_packed)(cache, *tokens, np.cumsum([0, *counts[rows]]), rows=np.int32(rows))
    assert np.isnan(out[:3]).all() and cache.lengths.tolist() == counts.tolist()
    assert_close(out[3:], np.concatenate([expected[2], expected[0, :1]]), spec)
    assert_close(jkv.read(cache)[1][2, :131], padded[2][2], spec)


def test_twelve_query_heads_to_a_kv_head_all_meet_the_exact_tokens(backend):
    spec, rng = make_spec(jkv.Full(16), exact=jkv.Exact(1, 2), dim=32), np.random.default_rng(0)
    (_, *earlier), tokens = (random_qkv(rng, spec, 2, size, group=12) for size in (5, 2))
    model, valid = Model(spec, 2), np.array([[True, False], [True, True]])
    model.update(*earlier)
    cache, _ = jkv.restore(jkv.to_payload(jkv.update(jkv.init(spec, 2), *earlier)), backend=backend)
    out, _ = jax.jit(jkv.attend_packed)(cache, *(x[valid] for x in tokens), np.int32([0, 1, 3]))
    assert_close(out, model.attend(*tokens, valid=valid)[valid], spec)


def test_a_full_row_does_not_stop_the_others():
    spec = make_spec(jkv.Full(4))
    tokens = [x[0] for x in random_qkv(np.random.default_rng(0), spec, 1, 8)]
    out, cache = jax.jit(jkv.attend_packed)(jkv.init(spec, 2), *tokens, np.array([0, 5, 7]))
    assert np.isnan(out).any((1, 2)).tolist() == [True] * 5 + [False] * 3 and cache.lengths.tolist() == [0, 2]
    with refused("overflow"):
        jkv.check(jkv.resume(cache))


@pytest.mark.slow
def test_temporaries_do_not_grow_with_the_batch():
    spec = make_spec(jkv.Full(4096), "4bit", "bfloat16", heads=4)

    def temporaries(batch):
        cache = jax.eval_shape(lambda: jkv.init_paged(spec, batch, num_pages=2048))
        tokens = [x[0] for x in random_qkv(np.random.default_rng(0), spec, 1, 576)]
        lowered = jax.jit(jkv.attend_packed, donate_argnums=0).lower(cache, *tokens, np.zeros(batch + 1, np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(256) < 1.1 * temporaries(64)


def test_a_step_copies_nothing_as_large_as_the_pool_or_the_table():
    spec, pool = make_spec(jkv.Full(1024), "4bit"), jkv.PagePool(2**18, 1)
    cache = jax.eval_shape(lambda: jkv.init_paged(spec, 256, num_pages=2**18, page_size=1))

    def step(cache, table, rows, x):
        return jkv.attend_packed(jkv.set_pages(cache, table, rows=rows), x, x, x, np.int32([0, 1]), rows=rows)

    lowered = jax.jit(step, donate_argnums=0).lower(cache, pool.table([None], 1024), np.int32([0]), numbered([0])[0][0])
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**19
