"""Pages that leave the device and come back."""

import contextlib
import dataclasses
import os
import shutil
import sqlite3
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from tests.saving.test_fuzz import RUNS, mutate_bytes, mutate_description, mutate_header, survivors
from tests.support import (
    DATA,
    assert_same,
    held,
    make_spec,
    random_calibration,
    random_qkv,
    refused,
    sealed,
    split_safetensors,
)

SPEC = make_spec(jkv.Full(32), "4bit", heads=2, exact=jkv.Exact(1, 2))
CALIBRATION = random_calibration(np.random.default_rng(0), SPEC)
TEXT = list(range(18))
TOKENS = random_qkv(np.random.default_rng(0), SPEC, 2, 18)


def empty(spec=SPEC, calibration=CALIBRATION, **options):
    return jkv.init_paged(spec, 2, **{"num_pages": 6, "page_size": 8} | options, calibration=calibration)


def filled(scale=1):
    tokens = (scale * x[:, :16] for x in TOKENS[1:])
    return jkv.update(jkv.set_pages(empty(), [[0, 1], [2, -1]]), *tokens, valid=FIRST_ROW[:, :16])


FIRST_ROW = np.array([[1], [0]]).repeat(18, 1)


def continued(cache, table):
    """The first row's output for its last two tokens, after a hit on the first 16."""
    cache = jkv.set_pages(jkv.reset(cache, [True, True]), [table, [-1] * len(table)], [16, 0])
    return jkv.attend(cache, *(x[:, 16:] for x in TOKENS), valid=FIRST_ROW[:, 16:])[0][0]


@pytest.mark.slow
def test_pages_go_into_any_pool_of_the_same_spec():
    source, larger = filled(), dataclasses.replace(SPEC, retention=jkv.Full(64))
    target = jkv.import_pages(empty(larger, num_pages=9, backend="xla"), [7, 3], jkv.export_pages(source, [0, 1]))
    np.testing.assert_allclose(continued(target, [7, 3, 0]), continued(source, [0, 1, 2]), atol=1e-5)
    with refused("does not hold the row's tokens"):
        continued(target, [3, 7, 0])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.slow
def test_pages_move_between_batch_shards_and_stacks():
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model")
    payloads = jkv.export_pages(jax.tree.map(lambda *xs: jnp.stack(xs), filled(), filled(scale=2)), [0, 1])
    stack = jax.tree.map(lambda x: jnp.stack([x, x]), empty(placement=placement))
    stack = jkv.import_pages(stack, [5, 1], payloads)
    assert jkv.export_pages(stack, [5, 1]) == payloads != jkv.export_pages(stack, [2, 4])
    stack = jkv.set_pages(stack, [[1], [2]], [0, 5])
    copied = jkv.copy_pages(stack, [-1, 0])
    assert stack.lengths.tolist() == [[0, 5]] * 2
    assert_same(*(jax.vmap(jkv.read)(each) for each in (copied, stack)))
    assert jkv.export_pages(copied, [3]) != jkv.export_pages(stack, [3])
    with refused(r"layer 0.0., row 1"):
        jkv.set_pages(stack, [[1], [1]], [0, 5])


def test_a_stacks_pages_are_copied_in_place():
    stack = jax.eval_shape(lambda: jax.tree.map(lambda x: jnp.stack([x, x]), empty(num_pages=4096)))
    compiled = jax.jit(jkv.copy_pages, donate_argnums=0).lower(stack, np.zeros(2, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stack.nbytes / 10


def test_each_retention_has_its_own_page_ids():
    full, window = SPEC.retention, jkv.Window(16)
    caches = [empty(), empty(dataclasses.replace(SPEC, retention=window))]
    first, second = jkv.export_pages([filled()], [0, 1])
    with refused("mapping by retention", "pages"):
        jkv.export_pages(caches, [0])
    blank = jkv.export_pages(caches, {full: [], window: [0]})[window]
    caches = jkv.import_pages(caches, {full: [4, 3], window: [5]}, {full: [first, second], window: blank})
    assert jkv.export_pages(caches, {full: [3], window: [4]}) == {full: [second], window: blank}


def test_a_page_of_another_kind_is_refused():
    (payload,) = jkv.export_pages(filled(), [0], label="mine")
    for cache, label, field in (
        (empty(), "", "label"),
        (empty(calibration=None), "mine", "calibration"),
        (empty(SPEC.with_preset("8bit")), "mine", "key_format"),
        (empty(page_size=16), "mine", "page_size"),
        ([empty()] * 2, "mine", "layers"),
    ):
        with refused("payload 0", field):
            jkv.import_pages(cache, [0], [payload], label=label)
    metadata, tensors = split_safetensors(payload)
    tensors["0.written"]["data"] = np.int32([0, 9]).tobytes()
    with refused("do not lie in one page"):
        jkv.import_pages(empty(), [0], [sealed(metadata, tensors)], label="mine")
    with refused("between 0 and 5"):
        jkv.export_pages(empty(), [6])


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header, mutate_description])
def test_a_damaged_page_is_refused(mutate):
    cache, payloads = empty(), jkv.export_pages(filled(), [0])
    for _, imported in survivors(lambda payload: jkv.import_pages(cache, [0], [payload]), payloads, mutate, RUNS // 2):
        assert jkv.export_pages(imported, [0]) == payloads


def stored(folder=None, budget="1MiB"):
    """A store into which `TEXT` has been evicted, with the caches and their pool."""
    store = jkv.PageStore(cache := empty(), budget, model="a", folder=folder)
    pool = jkv.PagePool(6, 8, spec=SPEC, store=store)
    pool.open("first")
    pool.reserve("first", 18)
    cache = jkv.update(jkv.set_pages(cache, pool.table(["first", None], 4)), *TOKENS[1:], valid=FIRST_ROW)
    pool.advance("first", TEXT)
    pool.close("first")
    pool.open("large")
    pool.reserve("large", 48)
    with refused("call swap first"):
        pool.table(["large"], 6)
    cache = pool.swap(cache)
    pool.close("large")
    return store, cache, pool


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_evicted_prefix_is_hit_in_the_store(on_disk, tmp_path):
    store, cache, pool = stored(tmp_path if on_disk else None)
    if on_disk:  # as after a restart
        pool = jkv.PagePool(6, 8, spec=SPEC, store=jkv.PageStore(cache := empty(), "1MiB", model="a", folder=tmp_path))
    assert len(store) == 2 and pool.match(TEXT, namespace="other") == 0 and pool.open("second", TEXT) == 16
    pool.reserve("second", 2)
    cache = pool.swap(cache)
    assert_same(continued(cache, pool.table(["second"], 3)[0].tolist()), continued(filled(), [0, 1, 2]))


def test_one_cache_may_stand_for_several_layers():
    def pools_on(caches):
        pools = jkv.PagePools(caches, store=store)
        return pools, pools.open("request", TEXT)

    store = jkv.PageStore(caches := [filled()] * 2, "1MiB", model="a")
    pools, _ = pools_on(caches)
    pools.reserve("request", 16)
    pools.advance("request", TEXT[:16])
    pools.swap(caches, everything=True)
    pools, found = pools_on(caches := [empty()] * 2)
    assert found == 16 and jkv.export_pages(pools.swap(caches), [0]) == jkv.export_pages([filled()] * 2, [0])


def test_the_folder_is_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    jkv.PageStore(empty(), 0, model="a", folder="~/pages")
    with refused("local path", "folder"):
        jkv.PageStore(empty(), 0, model="a", folder="gs://bucket/pages")
    assert [path.name for path in tmp_path.iterdir()] == ["pages"]


def test_another_model_or_calibration_never_hits(tmp_path):
    _, cache, pool = stored(tmp_path)
    for other, model in ((cache, "b"), (empty(calibration=None), "a")):
        store = jkv.PageStore(other, "1MiB", model=model, folder=tmp_path)
        assert len(store) == 2 and jkv.PagePool(6, 8, spec=SPEC, store=store).match(TEXT) == 0
    pool.open("second", TEXT)
    with refused("differ in layers, specs or calibrations"):
        pool.swap(empty(calibration=None))


@pytest.mark.parametrize("damage", ["flip", "swap"])
def test_a_damaged_page_is_a_miss_with_a_warning(damage, tmp_path):
    store, _, pool = stored(tmp_path)
    paths = list(tmp_path.glob("*.jkv-page"))
    for path, own, other in zip(paths, *(lambda data: (data, data[::-1]))([path.read_bytes() for path in paths])):
        path.write_bytes(other if damage == "swap" else own[:-40] + bytes([own[-40] ^ 1]) + own[-39:])
    with pytest.warns(UserWarning, match="damaged"):
        assert pool.open("second", TEXT) == 0
    assert len(store) == 1


def test_the_store_keeps_to_its_budget(tmp_path):
    size = stored()[0].nbytes // 2
    store, _, pool = stored(tmp_path, budget=size + 100)
    assert store.nbytes == size == sum(path.stat().st_size for path in tmp_path.glob("*.jkv-page"))
    assert pool.match(TEXT) == 8


def test_global_and_sliding_layers_get_one_answer():
    specs = {make_spec(jkv.Full(64)): 5, make_spec(jkv.Window(4)): 3}
    pools = jkv.PagePools([jkv.init_paged(spec, 1, num_pages=n, page_size=4) for spec, n in specs.items()])
    pools.open("r")
    for start in range(0, 20, 4):
        pools.reserve("r", 4)
        pools.advance("r", range(start, start + 4))
    with refused("out of pages"):
        pools.reserve("r", 1)
    pools.close("r")
    # The window has its last three pages, so it can go on from 12, 16 or 20 tokens, but not from 8.
    assert [pools.match([*range(n), 99]) for n in (20, 13, 9)] == [20, 12, 0]
    assert pools.open("s", range(21), most=11) == 0 and [pool.free_pages for pool in pools.pools.values()] == [5, 3]


def test_nothing_of_a_pages_earlier_text_leaves_the_device():
    def after_one_token(cache):
        cache = jkv.set_pages(jkv.reset(cache, [True, True]), [[1], [2]])
        return jkv.export_pages(jkv.update(cache, *(x[:, 17:] for x in TOKENS[1:])), [1])

    assert after_one_token(filled()) == after_one_token(empty())


def test_a_page_that_a_flagged_row_did_not_write_is_no_prefix():
    cache = jkv.set_pages(jkv.reset(filled(), [True, True]), [[0, 1], [-1, -1]])
    flagged = jax.jit(jkv.update)(cache, *(-x[:, :16] for x in TOKENS[1:]), valid=2 * FIRST_ROW[:, :16])
    with refused("does not hold the row's tokens"):
        continued(flagged, [0, 1, 2])


def test_a_hybrid_model_gets_no_hits():
    pools = jkv.PagePools({"attention": empty(), "ssm": jnp.zeros((2, 3))})
    pools.open("first")
    pools.reserve("first", 18)
    pools.advance("first", TEXT)
    assert pools.pools[SPEC.retention].match(TEXT) == 16 and pools.match(TEXT) == pools.open("second", TEXT) == 0


def test_a_passing_error_loses_no_page(tmp_path, monkeypatch):
    store, _, pool = stored(tmp_path)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="cannot be read now"):
        patch.setattr(Path, "read_bytes", mock.Mock(side_effect=OSError(24, "Too many open files")))
        assert pool.match(TEXT) == 0
    assert len(store) == 2 and pool.match(TEXT) == 16


def test_a_store_touches_only_what_it_wrote(tmp_path):
    (own := tmp_path / "mine.jkv-page").write_bytes(bytes(10**5))
    (tmp_path / f"{'a' * 64}.jkv-page").symlink_to(tmp_path / "gone")
    (leftover := tmp_path / ".jkv-unfinished").write_bytes(bytes(100))
    store, cache, _ = stored(tmp_path, stored()[0].nbytes)
    assert len(store) == 2 and own.exists() and not leftover.exists()
    assert len(jkv.PageStore(cache, 0, model="another", folder=tmp_path)) == 2


def test_stores_on_one_folder_share_its_budget_and_its_pages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budget = stored()[0].nbytes // 2 * 5
    first, second = (jkv.PageStore(empty(), budget, model="a", folder="pages") for _ in range(2))
    monkeypatch.chdir("/")
    shutil.rmtree(tmp_path / "pages")
    keep(first, "a")
    keep(second, "b")
    assert jkv.PagePools(empty(), store=second).open("r", TEXT, namespace="a") == 16
    keep(first, "c")
    assert hits(first) == hits(second) == [16, 8, 16] and first.nbytes == budget


def keep(store, namespace):
    pool = jkv.PagePools(cache := filled(), store=store)
    pool.open("r", namespace=namespace)
    pool.reserve("r", 16)
    pool.advance("r", TEXT[:16])
    pool.swap(cache, everything=True)


def hits(store):
    return [jkv.PagePools(empty(), store=store).match(TEXT, namespace=name) for name in "abc"]


@pytest.mark.parametrize("mishap", ["clock", "write", "index"])
def test_the_order_and_the_budget_survive(mishap, tmp_path, monkeypatch):
    def opened():
        return jkv.PageStore(empty(), stored()[0].nbytes // 2 * 5, model="a", folder=tmp_path)

    keep(opened(), "a")
    for path in tmp_path.glob("*.jkv-page") if mishap == "clock" else ():
        os.utime(path, (2**32, 2**32))
    if mishap == "index":
        (tmp_path / ".jkv-index").write_bytes(b"garbage" * 1000)
    keep(store := opened(), "b")
    if mishap == "write":
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="could not be stored"):
            patch.setattr(Path, "write_bytes", mock.Mock(side_effect=OSError(28, "No space left on device")))
            keep(store, "c")
        assert hits(store) == [16, 16, 0]
    keep(store, "c")
    assert hits(store)[1:] == [16, 16] and store.nbytes == store.budget and (mishap == "index" or hits(store)[0] == 8)


def test_a_hit_goes_on_while_another_process_holds_the_index(tmp_path, monkeypatch):
    keep(store := jkv.PageStore(empty(), "1MiB", model="a", folder=tmp_path), "")
    monkeypatch.setattr("jkv.paging.store._HIT_WAIT", 0)
    with contextlib.closing(sqlite3.connect(tmp_path / ".jkv-index")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert jkv.PagePools(empty(), store=store).open("r", TEXT) == 16


def test_a_hit_in_the_store_can_be_trimmed_before_it_is_loaded():
    keep(store := jkv.PageStore(empty(), "1MiB", model="a"), "")
    pools = jkv.PagePools(empty(), store=store)
    assert pools.open("r", TEXT) == 16
    pools.trim("r", 3)
    cache = jkv.set_pages(*pools.prepare(empty(), ["r", None], [1, 0]))
    np.testing.assert_array_equal(jkv.read(cache)[0][0, :13], jkv.read(filled())[0][0, :13])


def test_a_store_of_release_0_2_0_still_hits(tmp_path):
    cache = jkv.init_paged(make_spec(jkv.Full(16), "4bit", exact=jkv.Exact(1, 0)), 1, num_pages=2, page_size=8)
    store = jkv.PageStore(cache, "1MiB", model="m", folder=shutil.copytree(DATA / "store", tmp_path / "store"))
    pools = jkv.PagePools(cache, store=store)
    assert pools.open("r", range(9)) == 8
    assert held(jkv.set_pages(*pools.prepare(cache, ["r"], [1]))) == [list(range(8))]


@pytest.mark.parametrize(("release", "page"), [("0.3.0", "v1-of-128"), ("0.4.0", "v2")])
def test_a_store_with_pages_of_128_still_hits(release, page, tmp_path):
    cache = jkv.init_paged(make_spec(jkv.Full(256), "4bit", dim=16), 1, num_pages=2)
    store = jkv.PageStore(cache, "1MiB", model="m", folder=shutil.copytree(DATA / f"store-{release}", tmp_path / "own"))
    pools = jkv.PagePools(cache, store=store)
    assert pools.open("r", range(150)) == 128
    keys = jkv.read(jkv.set_pages(*pools.prepare(cache, ["r"], [1])))[0]
    np.testing.assert_allclose(keys[0, :128], np.load(DATA / "pages" / f"{page}.npy"), atol=1e-4)
