"""Faults that users of other KV caches reported. Queries are zero, so attention gives a mean."""

import dataclasses

import jax
import numpy as np
import pytest

import jkv
from tests.model import Model
from tests.support import assert_close, assert_same, held, make_spec, means, numbered, random_qkv, refused

WIDTH = 8


def write(cache, *rows, attend=jkv.attend):
    """Each row's numbers, padded to one shape so that the cases share compilations."""
    valid = np.arange(WIDTH) < np.array([[len(row)] for row in rows])
    out, cache = attend(cache, *numbered(*([*row, *[np.nan] * (WIDTH - len(row))] for row in rows)), valid=valid)
    return [np.round(x[v], 3).tolist() for x, v in zip(means(out), valid)], cache


def filled(backend, retention, *rows):
    return write(jkv.init(make_spec(retention), len(rows), backend=backend), *rows)[1]


def test_a_write_past_the_end_is_reported_and_loses_nothing(backend):
    cache = filled(backend, jkv.Full(8), range(1, 8))
    with refused("row 0.*overflow", "capacity"):
        write(cache, [8, 9, 10])
    out, flagged = write(cache, [8, 9, 10], attend=jax.jit(jkv.attend))
    assert held(flagged) == [[1, 2, 3, 4, 5, 6, 7]] and np.isnan(out).all()
    with refused("row 0.*overflow"):
        jkv.check(flagged)


def test_a_full_row_does_not_stop_the_others(backend):
    step = jax.jit(jkv.attend)
    cache = jkv.init(make_spec(jkv.Full(4)), 2, backend=backend)
    _, cache = write(cache, [1, 2, 3, 4], [1], attend=step)
    out, cache = write(cache, [5], [2], attend=step)
    assert np.isnan(out[0][0]) and out[1] == [1.5] and cache.lengths.tolist() == [4, 2]
    with refused("layer 0, row 0"):
        jkv.check([cache])


def test_a_call_takes_any_number_of_tokens(backend):
    first, cache = write(jkv.init(make_spec(jkv.Full(8)), 1, backend=backend), [1, 2, 3])
    second, _ = jkv.attend(cache, *numbered([4]))
    assert first == [[1, 1.5, 2]] and means(second) == pytest.approx(2.5)


def test_a_query_alone_stands_at_the_newest_position(backend):
    out, _ = jkv.attend(filled(backend, jkv.Full(8), [1, 2, 3]), numbered([0])[0])
    assert means(out) == pytest.approx(2)


def test_the_window_slides_as_it_fills(backend):
    first, cache = write(filled(backend, jkv.Window(4), [1, 2, 3]), [4])
    assert (first, write(cache, [5])[0]) == ([[2.5]], [[3.5]])


def test_a_chunk_does_not_evict_what_its_own_queries_need(backend):
    assert write(filled(backend, jkv.Window(4), [1, 2, 3, 4]), [5, 6, 7])[0] == [[3.5, 4.5, 5.5]]


def test_a_trim_over_tokens_that_are_gone_is_refused(backend):
    cache = jkv.update(jkv.init(make_spec(jkv.Window(8)), 1, backend=backend), *numbered(range(1, 21))[1:])
    with refused("trim refused", "rollback"):
        jkv.trim(cache, 5)
    assert held(jax.jit(jkv.trim)(cache, 5)) == [list(range(13, 21))]


def test_a_sliding_layer_can_be_quantized(backend):
    formats = {
        "key_format": jkv.Format("float32", jkv.RotatedInt(8)),
        "value_format": jkv.Format("float32", jkv.RotatedInt(4)),
    }
    spec = make_spec(jkv.Window(4), **formats)
    q, k, v = random_qkv(np.random.default_rng(0), spec, 1, 10)
    first, cache = jkv.attend(jkv.init(spec, 1, backend=backend), q[:, :5], k[:, :5], v[:, :5])
    second, _ = jkv.attend(cache, q[:, 5:], k[:, 5:], v[:, 5:])
    assert_close(np.concatenate([first, second], 1), Model(spec, 1).attend(q, k, v), spec)


def test_local_layers_get_short_buffers(backend):
    specs = [make_spec(jkv.Window(512))] * 5 + [make_spec(jkv.Full(32768))]
    real = sum(leaf.nbytes for spec in specs for leaf in jax.tree.leaves(jkv.init(spec, 1, backend=backend)))
    assert jkv.plan(specs, 1, backend=backend).total_bytes == real
    assert real // (2 * 64 * 4) == 5 * 512 + 32768


@pytest.mark.parametrize(("preset", "dtype"), [("dense", "bfloat16"), ("fp8", "float32"), ("4bit", "bfloat16")])
@pytest.mark.parametrize("in_scan", [False, True])
@pytest.mark.slow
def test_a_donated_step_does_not_copy_the_cache(preset, dtype, in_scan):
    """On XLA; the tests of the TPU and GPU compilers ask the same of the kernels."""
    spec = make_spec(jkv.Full(2**17), preset, dtype, heads=4, dim=128)
    caches = jax.eval_shape(lambda: [jkv.init(spec, 2, backend="xla")] * 2)
    tokens = random_qkv(np.random.default_rng(0), spec, 2, 1)

    def step(caches, tokens):
        outs, caches = zip(*(jkv.attend(cache, *tokens) for cache in caches))
        return list(caches), outs

    def loop(caches, tokens):
        return jax.lax.scan(lambda caches, _: step(caches, tokens), caches, length=3)

    memory = jax.jit(loop if in_scan else step, donate_argnums=0).lower(caches, tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.2 * caches[0].nbytes and memory.alias_size_in_bytes >= 2 * caches[0].nbytes


def test_an_empty_cache_can_be_restored(backend):
    fresh = jkv.init(make_spec(jkv.Full(8)), 1, backend=backend)
    restored, _ = jkv.restore(jkv.to_payload(fresh), backend=backend)
    assert_same(write(restored, [1, 2])[1], write(fresh, [1, 2])[1])


def test_unused_slots_are_not_saved_as_tokens(backend):
    payload = jkv.to_payload(filled(backend, jkv.Full(256), [1, 2]))
    out, cache = write(jkv.restore(payload, backend=backend)[0], [3])
    assert out == [[2]] and cache.lengths.tolist() == [3] and len(payload) < 3000


def test_left_padding_is_not_attended(backend):
    cache = jkv.init(make_spec(jkv.Full(4)), 2, backend=backend)
    out, cache = jkv.attend(cache, *numbered([1000, 1000, 1, 2], [1, 2, 3, 4]), valid=[[0, 0, 1, 1], [1, 1, 1, 1]])
    np.testing.assert_allclose(means(out), [[0, 0, 1, 1.5], [1, 1.5, 2, 2.5]], atol=1e-4)
    assert cache.lengths.tolist() == [2, 4]


def test_encodings_of_equal_size_are_not_mistaken_for_each_other(backend):
    polar = make_spec(jkv.Full(8), "turbo4")
    uniform = dataclasses.replace(polar.with_preset("4bit"), exact=None)
    with refused("TurboQuantPolar.*RotatedInt", "key_format"):
        jkv.restore(jkv.to_payload(jkv.init(polar, 1, backend=backend)), like=jkv.init(uniform, 1, backend=backend))
