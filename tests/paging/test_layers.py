"""One check of a table serves all the layers, at a cost that follows the live pages."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from jkv.cache import layers, pages
from jkv.cache.counters import faults_of
from jkv.errors import Fault
from tests.paging.simulation import Simulation
from tests.support import held, make_spec, numbered

SPEC = make_spec(jkv.Full(12), dim=8)
set_pages = jax.jit(jkv.set_pages)


def pools(spec=SPEC, count=3):
    return [jkv.init_paged(spec, 2, num_pages=6, page_size=4)] * count


def write(cache, *tokens):
    return jkv.update(cache, *numbered(tokens, tokens, dim=8)[1:], valid=np.arange(len(tokens)) < np.c_[[99, 0]])


@pytest.mark.parametrize("is_stack", [False, True])
def test_layers_with_equal_records_are_checked_once_and_one_that_missed_a_step_apart(is_stack, monkeypatch):
    checks, check = [], layers.assign_pages

    def counted(*arguments):
        jax.debug.callback(lambda: checks.append(1))
        return check(*arguments)

    def assigned(caches, length):
        checks.clear()
        given = jax.tree.map(lambda *xs: jnp.stack(xs), *caches) if is_stack else caches
        found = jax.block_until_ready(set_pages(given, np.int32([[3, 1, -1], [-1] * 3]), np.int32([length, 0])))
        jax.effects_barrier()
        return [jax.tree.map(lambda x, i=i: x[i], found) for i in range(3)] if is_stack else found

    monkeypatch.setattr(layers, "assign_pages", counted)
    caches = assigned([write(cache, 1, 2, 3) for cache in assigned(pools(), 0)], 3)
    assert len(checks) == 1 and [held(cache)[0] for cache in caches] == [[1, 2, 3]] * 3
    caches = assigned([write(caches[0], 4, 5, 6), caches[1], write(caches[2], 4, 5, 6)], 6)
    assert len(checks) == 3 and [faults_of(cache)[0] for cache in caches] == [0, Fault.UNWRITTEN_PAGE, 0]


def test_layers_of_other_formats_share_a_check_and_those_of_other_retentions_do_not():
    specs = SPEC, SPEC.with_preset("8bit"), make_spec(jkv.Window(12), dim=8)
    dense, quantized, window = (layers.kind_of(jax.eval_shape(lambda x=x: pools(x)[0])) for x in specs)
    assert dense == quantized != window


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_layers_on_different_devices_stay_there():
    devices = jax.devices()[:2]
    caches = jkv.set_pages(list(map(jax.device_put, pools(count=2), devices)), np.int32([[3, 1, -1], [-1] * 3]))
    assert [cache.lengths.devices() for cache in caches] == [{device} for device in devices]


def test_a_step_looks_up_no_more_entries_in_a_wider_table():
    def gathered(capacity):
        spec, x = make_spec(jkv.Full(capacity), dim=16), np.zeros((64, 1, 16), np.float32)
        cache = jax.eval_shape(lambda: jkv.init_paged(spec, 64, num_pages=256, backend="tpu"))

        def step(cache, table):
            return jkv.attend_packed(jkv.set_pages(cache, table, cache.lengths), x, x, x, np.arange(65))

        traced = jax.jit(step).trace(cache, np.zeros((64, capacity // 128), np.int32))
        shapes = re.findall(
            r"stablehlo.gather.*-> tensor<([\dx]+)xi32>", traced.lower(lowering_platforms=("tpu",)).as_text()
        )
        return sum(math.prod(map(int, shape.split("x"))) for shape in shapes)

    assert gathered(2**17) == gathered(2**12) > 0


def test_a_step_of_one_row_copies_nothing_as_large_as_the_pool():
    cache = jax.eval_shape(lambda: jkv.init_paged(SPEC, 1, num_pages=2**18, page_size=4))
    lowered = jax.jit(jkv.attend, donate_argnums=0).lower(cache, *numbered([0], dim=8))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**18


def test_a_window_visits_its_kept_pages_and_its_live_ones(monkeypatch):
    monkeypatch.setattr(pages, "_ENTRIES", 3)
    layout = jax.eval_shape(lambda: pools(make_spec(jkv.Window(6, keep=1)))[0])._layout
    table = jnp.int32([[5, -1, -1, -1, 2, 3, 4], [-1] * 7, [0, 1, -1, -1, -1, -1, -1]])

    def visit(visits, lines, columns):
        return visits.at[lines, columns].add(1, mode="drop", wrap_negative_indices=False)

    visits = pages.each_entry(layout, table, jnp.int32([22, 0, 8]), visit, 0 * table)
    assert visits.tolist() == [[1, 0, 0, 1, 1, 1, 0], [0] * 7, [1, 1, 0, 0, 0, 0, 0]]


def test_a_row_that_is_trimmed_back_before_a_lost_page_goes_on():
    (cache,) = pools(count=1)
    cache = write(jkv.set_pages(cache, [[3, 1, -1], [-1] * 3]), 1, 2, 3, 4, 5, 6)
    cache = jkv.import_pages(cache, [1], jkv.export_pages(cache, [3]))
    query = numbered([0], [0], dim=8)[0]
    step = jax.jit(lambda cache: jkv.attend(cache, query, valid=np.c_[[True, False]])[0][0].mean())
    assert np.isnan(step(cache)) and step(jkv.trim(cache, [2, 0])) == pytest.approx(2.5)


@pytest.mark.slow
def test_a_table_that_is_gone_through_in_many_turns_gives_the_same_outcomes(monkeypatch):
    at_once = Simulation(seed=1, slips=0.8).run(60)
    jax.clear_caches()
    monkeypatch.setattr(pages, "_ENTRIES", 5)
    assert Simulation(seed=1, slips=0.8).run(60) == at_once
    jax.clear_caches()
