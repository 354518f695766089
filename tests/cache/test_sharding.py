"""Four CPU devices in this process, and two real processes over loopback."""

import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from jax.sharding import AxisType

import jkv
from tests.model import Model
from tests.support import (
    COLLECTIVES,
    assert_close,
    assert_reads_like,
    assert_same,
    compilations,
    make_spec,
    random_calibration,
    random_qkv,
    refused,
    run_hosts,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def placement(shape=(2, 2), kind=AxisType.Auto, batch="data", heads="model"):
    return jkv.Placement(jax.make_mesh(shape, ("data", "model"), (kind, kind)), batch=batch, heads=heads)


def assert_sharded_alike(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(("shape", "paged"), [((2, 2), False), ((2, 2), True), ((1, 4), False)])
@pytest.mark.slow
def test_a_sharded_step_is_right_keeps_its_sharding_and_has_no_collective(shape, paged, kind):
    spec, rng, placed = (
        make_spec(jkv.Window(24), "4bit", heads=2, rollback=2),
        np.random.default_rng(0),
        placement(shape, kind),
    )
    calibration, sinks = random_calibration(rng, spec), rng.normal(size=4)
    options = {"placement": placed, "calibration": calibration}
    model = Model(spec, 4, calibration, 16 * paged, takes_hints=shape[1] <= spec.num_kv_heads)
    cache = jkv.init_paged(spec, 4, num_pages=16, page_size=16, **options) if paged else jkv.init(spec, 4, **options)
    plan = jkv.plan(cache)
    assert plan.bytes_per_device == sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(cache))
    assert ("replicated 4 times" in str(plan)) == (shape == (1, 4))
    empty = cache = jkv.set_pages(cache, np.arange(16).reshape(4, 4) % 8) if paged else cache

    step = jax.jit(lambda cache, *tokens: jkv.attend(cache, *tokens, sinks=sinks))
    like_q, like_k = (
        jax.NamedSharding(placed.mesh, jax.P("data", None, h)) for h in ("model", "model" if shape[1] == 2 else None)
    )
    for i in range(3):
        tokens = random_qkv(rng, spec, 4, 10)
        arguments = jax.device_put(tokens, [like_q, like_k, like_k])
        with compilations() as compiled:
            out, cache = step(cache, *arguments)
        assert bool(compiled) == (i == 0)
        assert_close(out, model.attend(*tokens, sinks=sinks), spec)
    assert_sharded_alike((out, cache), (arguments[0], empty))
    assert not re.search(COLLECTIVES, step.lower(cache, *arguments).compile().as_text())

    rows = [1, 0, 2, 3] if paged else [3, 0, 0, 1]
    cache = jkv.insert(jkv.take(jkv.trim(cache, [0, 1, 2, 0]), rows), 3, jkv.take(cache, [1]))
    cache = jkv.reset(jkv.convert(cache, spec), np.array([False, False, True, False]))
    model.take([*rows[:3], 1])
    model.trim([[0, 1, 2, 0][row] for row in rows[:3]] + [0])
    model.reset([False, False, True, False])
    assert_sharded_alike(cache, empty)
    assert_reads_like(cache, model)
    like = jkv.init(spec, 4, placement=placed)
    restored, _ = jkv.restore(jkv.to_payload(cache), like=like)
    assert_sharded_alike(restored, like)
    assert_reads_like(restored, model)


def test_kernels_run_under_shard_map(backend):
    spec, rng = make_spec(jkv.Full(16), heads=2), np.random.default_rng(0)
    # On several devices the interpreters race or deadlock, so the compiler tests cover those meshes.
    shape = (2, 2) if backend in ("xla", jax.default_backend()) else (1, 1)
    cache, model = jkv.init(spec, 2, backend=backend, placement=placement(shape)), Model(spec, 2)
    for _ in range(2):
        tokens = random_qkv(rng, spec, 2, 3)
        out, cache = jkv.attend(cache, *tokens)
        assert_close(out, model.attend(*tokens), spec)


def test_bad_placements():
    spec = make_spec(jkv.Full(8))
    with refused("not among"):
        placement(batch="rows")
    with refused("only once"):
        placement(heads=("data", "model"))
    with refused("3 does not split into 2"):
        jkv.init(spec, 3, placement=placement())
    with refused("another batch shard"):
        jkv.take(jkv.init_paged(spec, 2, num_pages=2, placement=placement()), [1, 0])


def test_placed_and_unplaced_together():
    spec, placed = make_spec(jkv.Full(8)), placement(kind=AxisType.Explicit)
    q, k, v = random_qkv(np.random.default_rng(0), spec, 2, 3)
    row = jax.device_put(jkv.update(jkv.init(spec, 1), k[:1], v[:1]), jax.devices()[3])
    assert jkv.insert(jkv.init(spec, 2, placement=placed), 1, row).lengths.tolist() == [0, 3]
    with jax.set_mesh(placed.mesh):
        cache = jkv.init(spec, 2)
        assert jkv.restore(jkv.to_payload(cache))[0].lengths.sharding.mesh == cache.lengths.sharding.mesh
        with refused("needs a placement"):
            jkv.attend(cache, jax.device_put(q, jax.P("data")), k, v)


def test_a_checkpoint_moves_to_another_mesh_through_the_validation_pass(tmp_path):
    spec, rng = make_spec(jkv.Window(20, keep=1), "4bit", "bfloat16", heads=4, rollback=2), np.random.default_rng(0)
    cache = jkv.init(spec, 4, placement=placement(), calibration=random_calibration(rng, spec))
    cache = jkv.update(cache, *random_qkv(rng, spec, 4, 30)[1:], valid=np.arange(30) < np.array([[30], [0], [5], [22]]))
    jkv.save_sharded(path := tmp_path / "checkpoint", {"a": cache}, metadata={"step": 1})
    like = jax.eval_shape(lambda: {"a": jkv.init(spec, 4, placement=placement((1, 4), AxisType.Explicit))})
    restored, metadata = jkv.load_sharded(path, like=like)
    assert metadata == {"step": 1} and restored["a"].placement == like["a"].placement
    assert jkv.to_payload(restored["a"]) == jkv.to_payload(cache)
    assert_same(jkv.read(restored["a"])[2], jkv.read(cache)[2])

    other = {"a": jkv.init(spec.with_preset("8bit"), 4, placement=placement())}
    with compilations() as compiled, refused("layer a", "key_format"):
        jkv.load_sharded(path, like=other)
    assert not compiled
    with pytest.raises(FileExistsError):
        jkv.save_sharded(path, cache)

    # Tensors of the right shapes that the checksums were not made for.
    import orbax.checkpoint as ocp

    arrays = ocp.PyTreeCheckpointer().restore(path / "tensors")
    ocp.PyTreeCheckpointer().save(path / "tensors", arrays | {"0.values.codes": arrays["0.keys.codes"]}, force=True)
    with refused("checksum", "0.values.codes"):
        jkv.load_sharded(path, like=like)
    for file in (path / "tensors").rglob("d/*"):
        file.write_bytes(b"")
    with refused("damaged"):
        jkv.load_sharded(path, like=like)
    header = json.loads((path / "header" / "metadata").read_text())
    (path / "header" / "metadata").write_text(json.dumps(header | {"version": "5"}))
    with refused("upgrade"):
        jkv.load_sharded(path, like=like)


def test_a_checkpoint_holds_stacks(tmp_path):
    spec, rng = make_spec(jkv.Window(20, keep=1), "4bit", "bfloat16", heads=4, rollback=2), np.random.default_rng(0)
    empty = jkv.init(spec, 4, placement=placement())
    layers = [jkv.update(empty, *random_qkv(rng, spec, 4, 30)[1:], valid=rng.random((4, 30)) < 0.7) for _ in range(2)]
    jkv.save_sharded(path := tmp_path / "checkpoint", jax.tree.map(lambda *xs: jnp.stack(xs), *layers))
    other = jkv.init(spec, 4, placement=placement((1, 4), AxisType.Explicit))
    restored, _ = jkv.load_sharded(path, like=jax.tree.map(lambda x: jnp.stack([x, x]), other))
    assert restored._codes.sharding.spec[3] == "model"
    assert jkv.to_payload(jkv.restore(jkv.to_payload(restored), like=[empty] * 2)[0]) == jkv.to_payload(layers)


def test_a_url_goes_to_orbax_whole(tmp_path, monkeypatch):
    """Orbax is a stand-in here, so nothing reaches a bucket."""
    import orbax.checkpoint as ocp

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(epath.Path("gs://bucket")), "exists", lambda _: False)
    monkeypatch.setattr(ocp, "Checkpointer", checkpointer := mock.MagicMock())
    cache = jkv.init(make_spec(jkv.Full(8), heads=2), 2, placement=placement())
    jkv.save_sharded("gs://bucket/name", cache)
    assert str(checkpointer().__enter__().save.call_args[0][0]) == "gs://bucket/name"
    with refused("cannot store to"):
        jkv.save_sharded("nowhere://bucket/name", cache)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_processes(tmp_path):
    run_hosts("tests.cache.two_processes", 2, 2, tmp_path / "checkpoint")
