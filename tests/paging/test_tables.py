import dataclasses

import jax
import numpy as np
import pytest

import jkv
from tests.model import Model
from tests.support import (
    assert_close,
    assert_reads_like,
    assert_same,
    held,
    make_spec,
    means,
    numbered,
    random_calibration,
    random_qkv,
    refused,
    slow,
)


def small(table, spec=None, **options):
    cache = jkv.init_paged(spec or make_spec(jkv.Full(12)), len(table), num_pages=6, page_size=4, **options)
    return jkv.set_pages(cache, table)


@pytest.mark.parametrize(
    ("spec", "page_size"),
    [slow(make_spec(jkv.Full(600), "4bit", rollback=2), 256), (make_spec(jkv.Window(60, keep=2), rollback=2), 128)],
    ids=["full", "window"],
)
@pytest.mark.usefixtures("unrated")
@pytest.mark.slow
def test_pages_behave_as_contiguous_rows(spec, page_size, backend):
    rng = np.random.default_rng(0)
    calibration, table = random_calibration(rng, spec), rng.permutation(12).reshape(3, 4)
    cache = jkv.init_paged(spec, 3, num_pages=12, page_size=page_size, backend=backend, calibration=calibration)
    cache, model = jkv.set_pages(cache, table), Model(spec, 3, calibration)
    # Rows that prefill beside rows that decode.
    for width, counts in ((190, [190, 1, 127]), (190, [190, 60, 2]), (1, [1, 0, 1])):
        tokens, valid = random_qkv(rng, spec, 3, width), np.arange(width) < np.array(counts)[:, None]
        out, cache = jkv.attend(cache, *tokens, valid=valid)
        assert_close(out, model.attend(*tokens, valid), spec, tipped=0.02)
    if isinstance(spec.retention, jkv.Window):
        table[0, 1] = -1
    cache = jkv.trim(jkv.set_pages(cache, table, cache.lengths), 2)
    model.trim(2)
    # A handover: extracted, saved, restored and inserted elsewhere.
    cache = jkv.insert(cache, 1, jkv.restore(jkv.to_payload(jkv.take(cache, [0])))[0])
    model.take([0, 0, 2])
    tokens = random_qkv(rng, spec, 3, 1)
    out, cache = jkv.attend(cache, *tokens)
    assert_close(out, model.attend(*tokens), spec)
    assert_reads_like(cache, model)
    assert_reads_like(jkv.restore(jkv.to_payload(cache), backend="xla")[0], model)


@pytest.mark.parametrize("encoding", [jkv.Fp8(), jkv.RotatedInt(3), jkv.TurboQuantPolar(2), jkv.Affine(5)])
@pytest.mark.slow
def test_every_encoding_in_small_pages_and_after_convert(encoding):
    dense, rng = make_spec(jkv.Chunked(7)), np.random.default_rng(0)
    format = jkv.Format("float32", encoding)
    spec = dataclasses.replace(dense, key_format=format, value_format=format, exact=jkv.Exact(1, 2))
    first, second, model = random_qkv(rng, spec, 2, 5), random_qkv(rng, spec, 2, 5), Model(spec, 2, page_size=4)
    model.attend(*first)
    cache = jkv.convert(jkv.attend(small([[5, 0, 3], [1, 4, 2]], dense), *first)[1], spec)
    assert_close(jkv.attend(cache, *second)[0], model.attend(*second), spec)


def test_a_row_without_its_page_is_flagged_and_unchanged():
    cache = jkv.update(small([[5, -1], [0, 1]]), *numbered([1, 2, 3], [4, 5, 6])[1:])
    with refused("row 0.*lacks", "table"):
        jkv.attend(cache, *numbered([7, 8], [7, 8]))
    out, flagged = jax.jit(jkv.attend)(cache, *numbered([7, 8], [7, 8]))
    assert held(flagged) == [[1, 2, 3], [4, 5, 6, 7, 8]] and np.isnan(out[0]).all()
    bereft = jkv.set_pages(cache, [[-1], [0]], [3, 3])
    assert np.isnan(means(jkv.read(bereft)[1])[0, :3]).all()
    for needs_the_page in (lambda: jkv.attend(bereft, numbered([0], [0])[0]), lambda: jkv.to_payload(bereft)):
        with refused("row 0.*lacks"):
            needs_the_page()
    with refused("row 0.*lacks"):
        jkv.insert(cache, 0, jkv.take(flagged, [1]))


def test_a_fork_cannot_write_until_it_has_its_own_page():
    cache = jkv.update(small([[5, 0], [1, 2]], make_spec(jkv.Full(12), "4bit")), *numbered([1, 2], [8, 9])[1:])
    forked = jkv.take(cache, [0, 0])
    with refused("shared page"):
        jkv.update(forked, *numbered([3], [4])[1:])
    apart = jkv.update(jkv.copy_pages(forked, [-1, 3]), *numbered([3], [4])[1:])
    assert held(jkv.set_pages(apart, [[5], [3]], [3, 3])) == [[1, 2, 3], [1, 2, 4]]


def test_a_prefix_hit_has_the_exact_first_token_and_none_of_the_previous_request():
    spec = make_spec(jkv.Full(12), "3bit", exact=jkv.Exact(1, 3))
    q, k, v = random_qkv(np.random.default_rng(0), spec, 2, 8)
    cache = jkv.update(small([[0, 1], [2, 3]], spec), k[:, :4], v[:, :4])
    hit = jkv.set_pages(cache, [[0, 1], [0, 3]], [4, 4])
    keys = jkv.read(hit)[0]
    assert_same(keys[:, 0], k[[0, 0], 0])
    assert_same(keys[0, 1:4], k[0, 1:4])
    assert_close(keys[1, 1:4], jkv.roundtrip(k[0, 1:4], spec.key_format), spec)
    # Once `recent` tokens have been computed again, the hit has cost nothing.
    out, _ = jkv.attend(hit, *(x[[0, 0], 4:] for x in (q, k, v)))
    np.testing.assert_allclose(out[0, 2:], out[1, 2:], atol=1e-6)


def test_one_table_for_each_retention():
    full, window = make_spec(jkv.Full(12)), make_spec(jkv.Window(2))
    caches = jkv.set_pages(
        [small([[0]], full), small([[0]], window)], {full.retention: [[1, 2]], window.retention: [[3] + [-1] * 8]}
    )
    jkv.update(caches[0], *numbered(range(6))[1:])
    with refused("lacks"):
        jkv.update(caches[1], *numbered(range(6))[1:])
    with refused("no entry for Window"):
        jkv.set_pages(caches, {full.retention: [[1]]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small([[6]]), "out of range"),
        (lambda: small([[-2]]), "out of range"),
        (lambda: jkv.set_pages(small([[0]]), [[0]], [13]), "past the capacity"),
        (lambda: jkv.set_pages(small([[0]]), [0]), "shape"),
        (lambda: jkv.copy_pages(small([[0]]), [6]), "out of range"),
        (lambda: jkv.set_pages(jkv.init(make_spec(jkv.Full(4)), 1), [[0]]), "init_paged"),
        (lambda: small([[0]], backend="tpu"), "multiple of 128"),
        (lambda: small([[0]], make_spec(jkv.Full(8), exact=jkv.Exact(5))), "fit one page"),
    ],
)
def test_bad_tables(call, message):
    with refused(message):
        call()


def test_convert_leaves_an_idle_prefix_its_own_tokens():
    cache = jkv.update(small([[0]], make_spec(jkv.Full(12), "4bit")), *numbered([1, 2, 3, 4])[1:])
    cache = jkv.update(jkv.set_pages(cache, [[1]], [0]), *numbered([100, 200, 300, 400])[1:])
    assert held(jkv.set_pages(jkv.convert(cache, cache.spec.with_preset("8bit")), [[0]], [4])) == [[1, 2, 3, 4]]


def test_a_row_copied_out_has_nothing_from_pages_that_it_gave_up():
    cache = small([[0, 1], [4, 5]], make_spec(jkv.Window(4), rollback=2))
    cache = jkv.set_pages(jkv.update(cache, *numbered(range(8), range(100, 108))[1:]), [[-1, 1], [4, 5]], [8, 8])
    row = jkv.take(cache, [0])
    assert held(row) == [[4, 5, 6, 7]]
    with refused("trim refused"):
        jkv.trim(row, 2)


def test_copying_over_a_live_page_is_not_silent():
    cache = jkv.update(small([[0], [1]]), *numbered([1, 2], [8, 9])[1:])
    with refused("row 1.*lacks"):
        jkv.attend(jkv.copy_pages(cache, [1, -1]), *numbered([3], [3]))
    with refused("twice"):
        jkv.copy_pages(cache, [3, 3])


def test_max_length_fixes_the_shape_of_a_ring():
    cache = small([[0]], make_spec(jkv.Window(4)), max_length=400)
    assert jkv.set_pages(cache, np.full((1, 100), -1)).nbytes == cache.nbytes
