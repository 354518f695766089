import collections
import dataclasses
import errno
import operator
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jkv
from jkv.saving.container import Writer
from tests.support import (
    assert_same,
    compilations,
    held,
    make_spec,
    numbered,
    random_calibration,
    random_qkv,
    refused,
    slow,
    split_safetensors,
)


def sample(spec=None, count=3):
    return jkv.update(jkv.init(spec or make_spec(jkv.Full(8)), 1), *numbered(range(count))[1:])


@pytest.mark.parametrize(
    "spec",
    [
        slow(make_spec(jkv.Window(130, keep=2), "3bit", "bfloat16", rollback=4)),
        make_spec(jkv.Full(400), "fp8", rollback=4),
    ],
    ids=["window", "full"],
)
@pytest.mark.slow
def test_decoding_goes_on_bit_for_bit_and_compiles_nothing(spec, backend):
    rng = np.random.default_rng(0)
    _, k, v = random_qkv(rng, spec, 2, 300)
    cache = jkv.init(spec, 2, backend=backend, calibration=random_calibration(rng, spec))
    cache = jkv.trim(jkv.update(cache, k, v, valid=np.arange(300) < np.array([[300], [9]])), 1)
    tokens = random_qkv(rng, spec, 2, 2)
    step = jax.jit(jkv.attend)
    expected = jax.block_until_ready(step(jkv.trim(cache, 3), *tokens))
    # The step runs outside the block, since an interpreter compiles operations of its own as it goes.
    with compilations() as compiled:
        restored = jkv.trim(jkv.restore(jkv.to_payload(cache), backend=backend)[0], 3)
        ready = step.lower(restored, *tokens).compile()
    assert not compiled
    actual = ready(restored, *tokens)
    assert_same(actual[0], expected[0])
    both = (split_safetensors(jkv.to_payload(each))[1] for each in (actual[1], expected[1]))
    # A file lacks a trimmed row's samples of noise.
    assert operator.eq(
        *({name: x for name, x in each.items() if name not in ("0.estimate.noise", "checksums")} for each in both)
    )
    assert jkv.to_payload(jkv.restore(jkv.to_payload(cache), backend="xla")[0]) == jkv.to_payload(cache)


def test_containers_and_metadata_come_back_as_they_were(tmp_path):
    caches = {"b.1": [sample(count=1), None, (sample(count=2),)], "list": sample(count=3), "é": {}}
    metadata = {"prompt": "naïve \0 <b>", "tokens": [1, 2**40], "nested": {"x": None, "y": 0.5}}
    jkv.save(tmp_path / "cache", caches, metadata=metadata)
    restored, read_back = jkv.load(str(tmp_path / "cache"))
    assert jax.tree.structure(restored) == jax.tree.structure(caches) and read_back == metadata
    assert held(restored["b.1"][2][0]) == [[0, 1]]
    assert jkv.restore(jkv.to_payload(sample()))[1] == {}


def test_other_pytrees_and_stacks_come_back_through_like():
    State = collections.namedtuple("State", "single stack")
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), sample(count=2), sample(count=4))
    payload = jkv.to_payload(State(sample(), stack))
    assert [held(cache) for cache in jkv.restore(payload)[0]] == [[[0, 1, 2]], [[0, 1]], [[0, 1, 2, 3]]]
    roomy = make_spec(jkv.Full(500))
    like = jax.eval_shape(lambda: State(jkv.init(roomy, 1), jax.vmap(lambda: jkv.init(roomy, 1), axis_size=2)()))
    restored, _ = jkv.restore(payload, like=like)
    assert jax.tree.structure(restored) == jax.tree.structure(like)
    assert held(jax.tree.map(lambda x: x[1], restored.stack)) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("like", "field"),
    [
        (lambda: {"a": sample(), "b": sample()}, "layers"),
        (lambda: {"b": sample()}, "tree"),
        (lambda: {"a": jkv.init(make_spec(jkv.Full(8)), 2)}, "batch_size"),
        (lambda: {"a": jkv.init(make_spec(jkv.Full(2)), 1)}, "capacity"),
        (lambda: {"a": jkv.init(make_spec(jkv.Window(8)), 1)}, "retention"),
        (lambda: {"a": jkv.init(make_spec(jkv.Full(8), heads=2), 1)}, "num_kv_heads"),
        (lambda: {"a": jkv.init_paged(make_spec(jkv.Full(8)), 1, num_pages=1)}, "like"),
    ],
)
def test_like_must_agree(like, field):
    with refused("like", field):
        jkv.restore(jkv.to_payload({"a": sample()}), like=like())


def test_nothing_stale_is_saved():
    spec = make_spec(jkv.Full(8), "4bit")
    one, other = (random_qkv(np.random.default_rng(seed), spec, 1, 7) for seed in (0, 1))
    other = [np.concatenate([x[:, :3], y[:, 3:]], 1) for x, y in zip(one, other)]
    first, second = (jkv.trim(jkv.attend(jkv.init(spec, 1), *tokens)[1], 4) for tokens in (one, other))
    assert jkv.to_payload(first) == jkv.to_payload(second)


def test_the_safetensors_library_reads_and_rewrites_a_file(tmp_path):
    jkv.save(tmp_path / "cache", sample())
    with safetensors.safe_open(tmp_path / "cache", "numpy") as file:
        payload = safetensors.numpy.save({name: file.get_tensor(name) for name in file.keys()}, file.metadata())  # noqa: SIM118
    assert held(jkv.restore(payload)[0]) == [[0, 1, 2]]


@pytest.mark.parametrize("metadata", [{1: "a"}, {"a": (1,)}, {"a": float("nan")}, {"a": b"x"}, ["a"]])
def test_metadata_that_would_change_is_refused(metadata):
    with refused("JSON", "metadata"):
        jkv.to_payload(sample(), metadata=metadata)


def test_a_failed_save_leaves_the_previous_file(tmp_path, monkeypatch):
    path = tmp_path / "cache"
    jkv.save(path, sample())
    before = path.read_bytes()
    with refused("trim refused"):
        jkv.save(path, jax.jit(jkv.trim)(sample(), 9))

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Writer, "append", full_disk)
    with pytest.raises(OSError, match="No space"):
        jkv.save(path, sample(count=5))
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_killed_save_leaves_the_previous_file(tmp_path):
    jkv.save(path := tmp_path / "cache", sample())
    script = f"""
import os, jkv
jkv.saving.container.Writer.append = lambda *_: os._exit(9)
jkv.save({str(path)!r}, [jkv.load({str(path)!r})[0]] * 2)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert held(jkv.load(path)[0]) == [[0, 1, 2]]


def test_a_missing_file_is_not_a_damaged_one(tmp_path):
    for load in (jkv.load, jkv.mlx.load):
        with pytest.raises(FileNotFoundError):
            load(tmp_path / "nothing")


def test_large_tensors_go_in_pieces(monkeypatch):
    spec = dataclasses.replace(make_spec(jkv.Full(40), "4bit"), num_kv_heads=3)
    cache = jkv.update(jkv.init(spec, 2), *random_qkv(np.random.default_rng(0), spec, 2, 30)[1:])
    whole = jkv.to_payload(cache)
    monkeypatch.setattr(jkv.saving.container, "_PIECE_BYTES", 1)
    assert jkv.to_payload(cache) == whole
    assert_same(jkv.read(jkv.restore(whole)[0]), jkv.read(cache))


def test_a_save_clears_what_a_killed_one_left_but_not_a_running_ones(tmp_path):
    old, running, foreign = (tmp_path / f".jkv-{name}.tmp" for name in ("a" * 16, "b" * 16, "mine"))
    for path in (old, running, foreign):
        path.write_bytes(b"half")
    for path in (old, foreign):
        os.utime(path, (0, 0))
    jkv.save(tmp_path / "own", [jkv.init(make_spec(jkv.Full(8)), 1)])
    assert {*tmp_path.iterdir()} == {running, foreign, tmp_path / "own"}


def test_swapped_arguments_of_save_are_refused():
    with refused("must be a file name", "path"):
        jkv.save([jkv.init(make_spec(jkv.Full(8)), 1)], "cache.safetensors")
