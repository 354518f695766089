"""Masks, trees, cross-attention, shared layers, stacks, latents and the log-sum-exp, against the float64 model."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from benchmarks.chips import scanned
from tests.model import Model
from tests.support import (
    assert_close,
    assert_reads_like,
    assert_same,
    make_spec,
    random_calibration,
    random_qkv,
    refused,
)

WINDOW = make_spec(jkv.Window(20, keep=2), "4bit")
LATENT = make_spec(jkv.Window(40), "4bit", dim=96, value_dim=64, latent=True)


def prefilled(spec, backend="auto", tokens=30, paged=False, batch=2):
    rng = np.random.default_rng(0)
    calibration = random_calibration(rng, spec)
    cache, model = (
        jkv.init(spec, batch, backend=backend, calibration=calibration),
        Model(spec, batch, calibration, 8 * paged),
    )
    if paged:
        cache = jkv.init_paged(spec, batch, num_pages=64, page_size=8, calibration=calibration)
        cache = jkv.set_pages(cache, rng.permutation(64).reshape(batch, -1))
    _, *kv = random_qkv(rng, spec, batch, tokens)
    valid = np.arange(tokens) < np.array([[tokens], [3]])[:batch]
    model.update(*kv, valid=valid)
    return rng, jkv.update(cache, *kv, valid=valid), model


def assert_attends_like(cache, model, *arrays, tipped=0.02, **options):
    out, cache, lse = jkv.attend(cache, *arrays, return_lse=True, **options)
    assert_close(out, model.attend(*arrays, **options), cache.spec, tipped)
    assert (np.isinf(lse) == np.isinf(model.lse)).all() and lse.dtype == jnp.float32
    assert_close(*(np.nan_to_num(x, neginf=0)[..., None] for x in (lse, model.lse)), cache.spec, tipped)
    return cache


@pytest.mark.usefixtures("unrated")
def test_a_mask_replaces_the_causal_rule(backend):
    rng, cache, model = prefilled(WINDOW, backend)
    for _ in range(2):
        options = {"mask": rng.random((2, 8, 8)) < 0.5, "valid": rng.random((2, 8)) < 0.8, "sinks": [0.5, 2.0]}
        cache = assert_attends_like(cache, model, *random_qkv(rng, WINDOW, 2, 8), **options)
    assert_reads_like(cache, model)


@pytest.mark.parametrize(
    ("spec", "paged"),
    [(WINDOW, True), (make_spec(jkv.Chunked(50), "8bit"), False), (make_spec(jkv.Full(200)), False), (LATENT, False)],
    ids=["window", "chunked", "full", "latent"],
)
@pytest.mark.slow
def test_a_mask_may_be_longer_than_a_chunk(spec, paged):
    rng, cache, model = prefilled(spec, paged=paged)
    image = (np.arange(150) >= 100) & (np.arange(150) < 140)
    mask = (np.tri(150, dtype=bool) | image[:, None] & image)[None]
    options = {"mask": mask, "valid": rng.random((2, 150)) < 0.95, "softcap": 5.0}
    options["tipped"] = 0.02 if spec == WINDOW else 0.3  # up to 50 queries see each code
    assert_reads_like(assert_attends_like(cache, model, *random_qkv(rng, spec, 2, 150), **options), model)


def test_a_query_that_sees_nothing_gives_zeros():
    tokens = random_qkv(np.random.default_rng(0), WINDOW, 2, 8)
    out, _, lse = jkv.attend(jkv.init(WINDOW, 2), *tokens, mask=np.zeros((1, 8, 8), bool), return_lse=True)
    assert not out.any() and (lse == -np.inf).all()


@pytest.mark.usefixtures("unrated")
def test_a_tree_of_drafts_equals_its_paths(backend):
    rng, cache, model = prefilled(WINDOW, backend)
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 5], [0, 2, 5, 6], [7]]
    mask, depths = [[[j in path for j in range(8)] for path in paths]], [[len(path) - 1 for path in paths]]
    tokens, accepted = random_qkv(rng, WINDOW, 2, 8), np.array([mask[0][6]] * 2)
    assert_same(assert_attends_like(cache, model, *tokens, mask=mask, depths=depths, write=False), cache)
    tree, _ = jkv.attend(cache, *tokens, mask=mask, depths=depths, write=False)
    assert_close(tree[:, paths[6]], model.attend(*(x[:, paths[6]] for x in tokens)), WINDOW)
    assert_reads_like(jkv.update(cache, *tokens[1:], valid=accepted), model)


@pytest.mark.usefixtures("unrated")
def test_cross_attention_takes_any_number_of_queries(backend):
    rng, cache, model = prefilled(WINDOW, backend)
    assert_attends_like(cache, model, random_qkv(rng, WINDOW, 2, 8)[0], causal=False)


def test_a_call_that_is_not_causal_sees_all_its_tokens():
    rng, cache, model = prefilled(WINDOW)
    assert_reads_like(assert_attends_like(cache, model, *random_qkv(rng, WINDOW, 2, 8), causal=False), model)


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.slow
def test_layers_share_a_cache_through_one_update(tokens):
    rng, cache, model = prefilled(WINDOW)
    _, k, v = random_qkv(rng, WINDOW, 2, tokens)
    for _ in range(2):
        assert_attends_like(cache, model, random_qkv(rng, WINDOW, 2, tokens)[0], k, v, write=False)
    model.update(k, v)
    assert_reads_like(jkv.update(cache, k, v), model)


@pytest.mark.parametrize("preset", ["dense", "4bit"])
def test_sharing_is_in_place(preset):
    spec = make_spec(jkv.Full(2**16), preset, "bfloat16", heads=4)

    def step(cache, q, k, v):
        for _ in range(3):
            q, cache = jkv.attend(cache, q, k, v, write=False)
        return q, jkv.update(cache, k, v)

    cache, tokens = jax.eval_shape(lambda: jkv.init(spec, 2)), random_qkv(np.random.default_rng(0), spec, 2, 1)
    memory = jax.jit(step, donate_argnums=0).lower(cache, *tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.2 * cache.nbytes


def test_attention_split_between_caches_merges_exactly():
    spec = make_spec(jkv.Full(32))
    q, k, v = random_qkv(np.random.default_rng(0), spec, 2, 16)
    halves = (jkv.update(jkv.init(spec, 2), k[:, i::2], v[:, i::2]) for i in range(2))
    outs, _, lses = zip(*(jkv.attend(half, q[:, -1:], return_lse=True) for half in halves))
    merged = (jax.nn.softmax(jnp.stack(lses), 0)[..., None] * jnp.stack(outs)).sum(0)
    assert_close(merged, Model(spec, 2).attend(q, k, v)[:, -1:], spec)


def stack_of(caches):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *caches)


def assert_scans_like_a_list(backend, paged):
    (rng, first, _), (_, second, _) = (prefilled(WINDOW, backend, tokens, paged) for tokens in (30, 20))
    tokens = [x.reshape(2, 2, *x.shape[1:]) for x in random_qkv(rng, WINDOW, 4, 1)]
    outs, stack = jax.jit(scanned)(stack_of([first, second]), *tokens)
    for i, cache in enumerate((first, second)):
        out, cache = jkv.attend(cache, *(x[i] for x in tokens))
        assert_close(outs[i], out, WINDOW)
        for ours, theirs in zip(jkv.read(jax.tree.map(lambda x, i=i: x[i], stack)), jkv.read(cache)):
            assert_close(ours, theirs, WINDOW)
    assert jkv.next_positions(stack, 2, layer=1).tolist() == [[21, 22], [4, 5]]


def test_a_scan_over_a_stack(backend):
    assert_scans_like_a_list(backend, paged=False)


def test_a_scan_over_a_paged_stack():
    assert_scans_like_a_list("auto", paged=True)


@pytest.mark.parametrize("name", ["auto", "xla"])
def test_a_scan_over_a_stack_is_in_place(name):
    spec = make_spec(jkv.Full(2**17), "4bit", "bfloat16", heads=4)
    stack = jax.eval_shape(lambda: stack_of([jkv.init(spec, 1, backend=name)] * 8))
    tokens = [x[:, None] for x in random_qkv(np.random.default_rng(0), spec, 8, 1)]
    memory = jax.jit(scanned, donate_argnums=0).lower(stack, *tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < stack.nbytes / 8 / 2


@pytest.mark.usefixtures("unrated")
def test_a_latent_is_attended_and_read(backend):
    rng, cache, model = prefilled(LATENT, backend)
    for tokens in (8, 1):
        cache = assert_attends_like(cache, model, *random_qkv(rng, LATENT, 2, tokens, group=4), tipped=0.5)
    assert_reads_like(cache, model, tipped=0.05)


@pytest.mark.usefixtures("unrated")
def test_deepseeks_latent_with_128_query_heads(backend):
    spec = make_spec(jkv.Full(64), "4bit", "bfloat16", dim=576, value_dim=512, latent=True)
    rng, cache, model = prefilled(spec, backend, batch=1)
    assert_attends_like(cache, model, *random_qkv(rng, spec, 1, 1, group=128), scale=0.05)


@pytest.mark.parametrize("preset", list(jkv.PRESETS))
@pytest.mark.slow
def test_a_latent_is_stored_once_and_saved(preset):
    spec = dataclasses.replace(LATENT.with_preset(preset, "bfloat16"), retention=jkv.Full(4096))
    twice = jkv.plan(dataclasses.replace(spec, latent=False), 1)
    assert jkv.plan(spec, 1).total_bytes < 0.7 * twice.total_bytes and "stored once" in repr(jkv.plan(spec, 1))
    _, cache, model = prefilled(spec)
    assert_reads_like(jkv.restore(jkv.to_payload(cache))[0], model, tipped=1 / 30)  # one fp8 key lies on a tie


@pytest.mark.slow
def test_a_latent_is_converted_and_paged():
    rng, cache, model = prefilled(LATENT, paged=True)
    cache = assert_attends_like(cache, model, *random_qkv(rng, LATENT, 2, 8, group=4))
    assert_close(jkv.read(jkv.convert(cache, LATENT.with_preset("dense")))[1], jkv.read(cache)[1], LATENT)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("spec", [dataclasses.replace(WINDOW, num_kv_heads=2), LATENT], ids=["window", "latent"])
@pytest.mark.slow
def test_everything_at_once_under_a_placement(spec):
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model")
    rng, model = np.random.default_rng(0), Model(spec, 2)
    stack = stack_of([jkv.init(spec, 2, placement=placement)] * 2)
    for _ in range(2):
        tokens, mask = random_qkv(rng, spec, 2, 8), rng.random((2, 8, 8)) < 0.7
        out, stack, lse = jkv.attend(stack, *tokens, mask=mask, layer=1, return_lse=True)
        assert_close(out, model.attend(*tokens, mask=mask), spec)
    assert_close(lse, model.lse, spec)
    assert stack.lengths.tolist() == [[0, 0], [16, 16]]


SQUARE = np.ones((1, 8, 8), bool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": SQUARE[0]}, "mask must have shape"),
        ({"mask": SQUARE.repeat(3, 0)}, "1 or 2 rows"),
        ({"mask": SQUARE * 0.0}, "booleans"),
        ({"mask": SQUARE * 2}, "0 and 1"),
        ({"mask": SQUARE, "depths": [range(8)]}, "write=False"),
        ({"mask": SQUARE, "depths": [range(1, 9)], "write": False}, "depth"),
        ({"layer": 0}, "needs a stack"),
        ({"causal": 1}, "True or False"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with refused(re.escape(message)):
        jkv.attend(jkv.init(WINDOW, 2), *random_qkv(np.random.default_rng(0), WINDOW, 2, 8), **options)


def test_a_bad_layer_is_refused_or_flagged():
    stack, (q, k, v) = stack_of([jkv.init(WINDOW, 2)] * 2), random_qkv(np.random.default_rng(0), WINDOW, 2, 1)
    with refused("between 0 and 1", "layer"):
        jkv.update(stack, k, v, layer=2)
    with refused("pass layer="):
        jkv.attend(stack, q, k, v)
    out, stack = jax.jit(jkv.attend)(stack, q, k, v, layer=-1)
    assert np.isnan(out).all() and not stack.lengths.any()
    with refused(r"layer 0\[0\], row 0.*layer index"):
        jkv.check(stack)
    with refused("pass no v"):
        jkv.update(jkv.init(LATENT, 1), np.zeros((1, 1, 1, 96)), np.zeros((1, 1, 1, 64)))


def hybrid(batch):
    cache = jkv.update(jkv.init(WINDOW, batch), *random_qkv(np.random.default_rng(batch), WINDOW, batch, 8)[1:])
    return {"attention": cache, "ssm": (jnp.arange(1, 1 + 6 * batch, dtype=jnp.bfloat16).reshape(batch, 2, 3),)}


@pytest.mark.slow
def test_recurrent_state_follows_its_rows():
    caches, state = hybrid(2), np.asarray(hybrid(2)["ssm"][0])
    assert (jkv.take(caches, [1, 0])["ssm"][0] == state[::-1]).all()
    assert (jkv.insert(caches, 1, hybrid(1))["ssm"][0] == state[:1]).all()
    assert (jkv.reset(caches, [True, False])["ssm"][0] == state * [[[0]], [[1]]]).all()
    assert jkv.plan(caches).total_bytes == caches["attention"].nbytes + state.nbytes
    for like in (None, caches):
        assert_same(jkv.restore(jkv.to_payload(caches), like=like)[0]["ssm"], caches["ssm"])
    with refused("recurrent state of layer ssm.0"):
        jkv.trim(caches, 1)
    with refused("leads with their batch axis"):
        jkv.check(caches | {"ssm": state[:1]})


def test_a_refused_insert_leaves_the_recurrent_state_too():
    caches = hybrid(2)
    assert_same(jax.jit(jkv.insert)(caches, 5, hybrid(1))["ssm"], caches["ssm"])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.slow
def test_a_checkpoint_holds_latents_and_recurrent_state(tmp_path):
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model")
    rng = np.random.default_rng(0)
    empty = jkv.init(LATENT, 2, placement=placement, calibration=random_calibration(rng, LATENT))
    caches = [jkv.update(empty, random_qkv(rng, LATENT, 2, 30)[1]), hybrid(2)["ssm"][0]]
    jkv.save_sharded(tmp_path / "checkpoint", caches)
    restored, _ = jkv.load_sharded(tmp_path / "checkpoint", like=caches)
    assert jkv.to_payload(restored) == jkv.to_payload(caches)
