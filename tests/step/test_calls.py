"""The rules that do not depend on the back end."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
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
)

SPEC = make_spec(jkv.Full(8))
Q, K, V = numbered([1, 2], [3, 4])


@pytest.fixture
def cache():
    return jkv.update(jkv.init(SPEC, 2), K, V)


@pytest.mark.parametrize(
    ("call", "field", "message"),
    [
        (lambda c: jkv.update(c, K[..., :32], V), "k", r"\[2, tokens, 1, 64\], got \(2, 2, 1, 32\)"),
        (lambda c: jkv.update(c, K, V[:, :1]), "v", r"\[2, 2, 1, 64\]"),
        (lambda c: jkv.update(c, K.astype(int), V), "k", "float dtype, got int"),
        (lambda c: jkv.update(c, K, V, valid=[True, True]), "valid", r"\[2, 2\]"),
        (lambda c: jkv.update(c, K, V, valid=[[0, -np.inf], [0, 0]]), "valid", "0 and 1"),
        (lambda c: jkv.update([c], K, V), "cache", "one layer"),
        (lambda c: jkv.attend(c, Q, K), "v", "both"),
        (lambda c: jkv.attend(c, Q[:1], K, V), "q", "got"),
        (lambda c: jkv.attend(c, Q, K, V, softcap=0), "softcap", "above 0"),
        (lambda c: jkv.attend(c, Q, K, V, sinks=np.zeros(3)), "sinks", r"\[1\]"),
        (lambda c: jkv.attend(jkv.init(make_spec(jkv.Full(8), heads=2), 2), Q), "q", "multiple of 2"),
        (lambda c: jkv.attend(jkv.init(make_spec(jkv.Window(8)), 2), Q), "rollback", "1 queries, got 2"),
        (lambda c: jkv.read(c, start=4, size=5), "size", "between 0 and 4"),
        (lambda c: jkv.trim(c, 1.0), "n", "integer"),
        (lambda c: jkv.trim(c, -1), "n", "negative"),
        (lambda c: jkv.trim(c, 2**32 + 1), "n", "greater than the length"),
        (lambda c: jkv.trim([c, K], 1), "caches", "layer 1"),
        (lambda c: jkv.reset(c, [0, 1]), "mask", "booleans"),
        (lambda c: jkv.take(c, [0, 2]), "rows", "row 1.*out of range"),
        (lambda c: jkv.insert(c, -1, jkv.take(c, [0])), "rows", "out of range"),
        (lambda c: jkv.insert(c, 0, jax.jit(jkv.trim)(jkv.take(c, [0]), 9)), "n", "trim refused"),
        (lambda c: jkv.insert(c, 0, c), "other", "batch size 1"),
        (lambda c: jkv.insert(c, 0, jkv.init(SPEC.with_preset("fp8"), 1)), "key_format", "Fp8"),
        (lambda c: jkv.read(jax.tree.map(lambda x: x[None], c)), "cache", "vmap"),
        (lambda c: jkv.check(jax.eval_shape(lambda: c)), "caches", "not their shapes"),
        (lambda c: jax.grad(lambda v: jkv.attend(c, Q, K, v)[0].sum())(V), "gradient", "roundtrip"),
        (lambda c: jax.grad(lambda v: jkv.read(jkv.update(c, K, v))[1].sum())(V), "gradient", "roundtrip"),
    ],
)
def test_bad_calls_raise(cache, call, field, message):
    with refused(message, field):
        call(cache)


@pytest.mark.parametrize(
    "fault",
    [
        lambda c: jkv.trim(c, jnp.array([3, 0])),
        lambda c: jkv.take(c, jnp.array([-1, 1])),
        lambda c: jkv.insert(c, -5, jkv.take(c, jnp.array([1]))),
        lambda c: jkv.insert(c, 0, jkv.update(jkv.init(make_spec(jkv.Full(9)), 1), *numbered(range(9))[1:])),
    ],
)
def test_a_flagged_row_keeps_its_tokens_and_stops_until_it_is_replaced(cache, fault):
    out, flagged = jkv.attend(jax.jit(fault)(cache), Q, K, V)
    assert held(flagged) == [[1, 2], [3, 4, 3, 4]] and np.isnan(out).all((1, 2, 3)).tolist() == [True, False]
    with refused("layer local, row 0"):
        jkv.check({"global": cache, "local": flagged})
    jkv.check([jkv.reset(flagged, [True, False]), jkv.insert(flagged, 0, jkv.take(cache, [1]))])


def test_a_row_is_trimmed_in_all_layers_or_in_none():
    tokens = numbered(range(1, 7), range(1, 7))[1:]
    caches = [jkv.update(jkv.init(make_spec(r, rollback=1), 2), *tokens) for r in (jkv.Full(8), jkv.Window(2))]
    trimmed = jax.jit(jkv.trim)(caches, jnp.array([3, 1]))
    assert [held(cache) for cache in trimmed] == [[[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5]], [[5, 6], [4, 5]]]
    with refused("layer 1, row 0"):
        jkv.trim(caches, [3, 1])


def test_a_ring_refuses_a_trim_that_needs_lost_exact_tokens():
    cache = jkv.update(jkv.init(make_spec(jkv.Window(64), "4bit", rollback=2), 1), *numbered(range(30))[1:])
    assert jkv.trim(cache, 2).lengths == 28 and jkv.trim(cache, 30).lengths == 0
    with refused("trim refused"):
        jkv.trim(cache, 3)


def test_queries_whose_tokens_a_trim_took_are_refused():
    cache = jkv.update(jkv.init(make_spec(jkv.Window(2), rollback=1), 2), *numbered(range(6), range(6))[1:])
    assert means(jkv.attend(cache, Q)[0])[0].tolist() == [3.5, 4.5]
    with refused("lost"):
        jkv.attend(jkv.trim(cache, 1), Q)


def test_insert_takes_a_smaller_cache_but_no_other_calibration():
    spec, rng = make_spec(jkv.Full(300), "4bit"), np.random.default_rng(0)
    calibration, (_, k, v) = random_calibration(rng, spec), random_qkv(rng, spec, 1, 30)
    small = jkv.update(jkv.init(dataclasses.replace(spec, retention=jkv.Full(32)), 1, calibration=calibration), k, v)
    model = Model(spec, 2, calibration)
    model.update(k.repeat(2, 0), v.repeat(2, 0), [[0] * 30, [1] * 30])
    assert_reads_like(jkv.insert(jkv.init(spec, 2, calibration=calibration), 1, small), model)
    with refused("calibrations", "calibration"):
        jkv.insert(jkv.init(spec, 2, calibration=False), 1, small)


@pytest.mark.slow
def test_write_false_and_queries_alone_give_the_same_output():
    spec = make_spec(jkv.Window(24), "4bit", rollback=2)
    q, k, v = random_qkv(np.random.default_rng(0), spec, 2, 43)
    cache, new = jkv.update(jkv.init(spec, 2), k[:, :40], v[:, :40]), [x[:, 40:] for x in (q, k, v)]
    out, written = jkv.attend(cache, *new)
    unwritten, same = jkv.attend(cache, *new, write=False)
    assert_same((unwritten, same), (out, cache))
    assert_close(jkv.attend(written, new[0])[0], out, spec)


def test_dtypes_and_empty_calls():
    cache = jkv.init(make_spec(jkv.Full(8), dtype="bfloat16"), 2)
    out, cache = jkv.attend(cache, Q.astype(np.float16), K.astype(np.float64), V + 2**-12)
    assert out.dtype == jnp.float16 and means(out).tolist() == [[1, 1.5], [3, 3.5]]
    assert jkv.read(cache)[1].dtype == jnp.bfloat16
    out, same = jkv.attend(cache, Q[:, :0], K[:, :0], V[:, :0])
    assert out.shape == (2, 0, 1, 64) and same is cache


def test_read_selects_slots():
    cache = jkv.update(jkv.init(make_spec(jkv.Window(40, keep=3), "4bit"), 1), *numbered(range(100))[1:])
    whole = jkv.read(cache)
    for start in (0, 2, 20, 38):
        chex.assert_trees_all_close(
            jkv.read(cache, start=start, size=5), tuple(x[:, start : start + 5] for x in whole), atol=1e-4
        )
    assert jax.jit(lambda start: jkv.read(cache, start=start, size=5))(41)[2].tolist() == [[98, 99, -1, -1, -1]]


@pytest.mark.slow
def test_every_state_of_a_spec_shares_one_trace_and_old_states_stay_usable():
    spec = make_spec(jkv.Window(8), "4bit", rollback=1)
    step = jax.jit(chex.assert_max_traces(lambda cache: jkv.attend(cache, Q, K, V)[1], n=1), donate_argnums=0)
    old = step(jkv.init(spec, 2))
    calibrated = jkv.init(spec, 2, calibration=random_calibration(np.random.default_rng(0), spec))
    derived = jkv.trim(old, 1), jkv.take(old, [1, 0]), jkv.reset(old, [True, False]), jkv.convert(old, spec)
    for cache in (calibrated, jkv.restore(jkv.to_payload(old))[0], *derived):
        jkv.check(step(cache))
    assert held(old) == [[1, 2], [3, 4]]


def test_caches_pass_through_loops(cache):
    grown = jax.lax.while_loop(lambda c: c.lengths[0] < 6, lambda c: jkv.update(c, K, V), cache)
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), cache, grown)
    _, stack = jax.lax.scan(lambda _, layer: (None, jkv.update(layer, K, V)), None, stack)
    assert stack.lengths.tolist() == [[4, 4], [8, 8]]
    with refused(r"layer 0\[1\], row 0"):
        jkv.check(jax.vmap(lambda layer: jkv.update(layer, K, V))(stack))


def test_a_long_prefill_builds_no_square_matrix():
    spec, tokens = make_spec(jkv.Full(16384), "4bit"), jax.ShapeDtypeStruct((1, 16384, 1, 64), jnp.float32)
    compiled = jax.jit(jkv.attend).lower(jax.eval_shape(lambda: jkv.init(spec, 1)), tokens, tokens, tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2 / 4


@pytest.mark.parametrize("held_tokens", [0, 1])
def test_queries_before_position_zero_are_a_fault(held_tokens):
    cache = jkv.update(jkv.init(SPEC, 2), K, V, valid=np.arange(2) < np.c_[[2, held_tokens]])
    with refused("row 1.*too few tokens", "q"):
        jkv.attend(cache, Q)
    out, flagged = jax.jit(jkv.attend)(cache, Q)
    assert np.isnan(out).all((1, 2, 3)).tolist() == [False, True] and held(flagged) == held(cache)
    assert means(jkv.attend(cache, Q, valid=[[1, 1], [0, 0]])[0]).tolist() == [[1, 1.5], [0, 0]]


def test_cross_attention_to_an_empty_row_is_a_fault_unless_it_is_part_of_a_split():
    with refused("too few tokens", "q"):
        jkv.attend(jkv.init(SPEC, 2), Q, causal=False)
    out, _, lse = jkv.attend(jkv.init(SPEC, 2), Q, causal=False, return_lse=True)
    assert not out.any() and (lse == -np.inf).all()
