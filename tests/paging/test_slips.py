"""A pool's table is complete: whatever the caller forgets, a request gets its own tokens or a fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from tests.paging.simulation import SLIPS, Simulation
from tests.support import assert_same, held, make_spec, numbered, random_qkv, refused

SPEC = make_spec(jkv.Full(12))


class Server:
    """Two rows, whose values are their tokens."""

    def __init__(self, spec=SPEC, **options):
        self.cache = jkv.init_paged(spec, 2, num_pages=6, page_size=4, **options)
        self.pool = jkv.PagePools(self.cache)

    def table(self, requests, counts):
        self.cache, table = self.pool.prepare(self.cache, requests, counts)
        return table[self.cache.spec.retention]

    def write(self, *feeds):
        padded = [[*feed, *[0] * (8 - len(feed))] for feed in feeds]
        self.cache = jkv.update(self.cache, *numbered(*padded)[1:], valid=np.arange(8) < np.c_[[*map(len, feeds)]])

    def step(self, *lines):
        """Each line is a request and its tokens."""
        requests, feeds = zip(*lines)
        self.cache = jkv.set_pages(self.cache, table := self.table(requests, [*map(len, feeds)]))
        self.write(*feeds)
        for request, feed in (line for line in lines if line[0]):
            self.pool.advance(request, feed)
        return table


IDLE = (None, [])


@pytest.fixture
def server():
    (server := Server()).pool.open("a")
    server.first_table = server.step(("a", [1, 2, 3]), IDLE)
    return server


def test_a_table_brings_its_copies_and_lengths(server):
    server.pool.open("other")
    server.step(("a", []), ("other", [7, 7, 7, 7]))
    server.pool.close("other")
    server.pool.fork("a", "b")
    server.step(("b", [4]), ("a", [5, 6]))
    assert held(server.cache) == [[1, 2, 3, 4], [1, 2, 3, 5, 6]]
    server.pool.close("b")
    server.pool.open("c")
    server.pool.trim("a", 3)
    server.step(("c", [9]), ("a", [8]))
    assert held(server.cache) == [[9], [1, 2, 8]]


def test_a_fork_keeps_its_source_until_it_has_the_copy(server):
    server.pool.fork("a", "b")
    server.pool.reserve("b", 1)
    server.pool.close("a")
    server.pool.open("c")
    server.step(("c", [7, 7, 7, 7]), IDLE)
    server.step(("c", []), ("b", [4]))
    assert held(server.cache)[1] == [1, 2, 3, 4] and server.pool.free_pages == 4


def test_copy_pages_and_lengths_may_still_be_passed(server):
    server.pool.fork("a", "b")
    copies = [-1, server.pool.reserve("b", 1)[SPEC.retention]]
    server.cache = jkv.copy_pages(jkv.take(server.cache, [0, 0]), copies)
    table = server.table(["a", "b"], [1, 1])
    with refused("leave them out", "lengths"):
        jkv.set_pages(server.cache, table, [3, 2])
    server.cache = jkv.set_pages(server.cache, table, [3, 3])
    server.write([4], [5])
    assert held(server.cache) == [[1, 2, 3, 4], [1, 2, 3, 5]]


def test_one_table_serves_all_that_was_reserved(server):
    table = server.table(["a", None], [3, 0])
    for token in (4, 5, 6):
        server.cache = jkv.set_pages(server.cache, table)
        server.write([token], [])
    assert held(server.cache)[0] == [1, 2, 3, 4, 5, 6]
    with refused("more than its pool has reserved"):
        server.write([7], [])
    with refused("older"):
        jkv.set_pages(server.cache, server.first_table)


def test_a_step_that_the_pool_missed(server):
    server.cache = jkv.set_pages(server.cache, server.table(["a", None], [1, 0]))
    server.write([4], [])
    for call in (lambda: server.pool.fork("a", "b"), lambda: server.pool.trim("a", 1)):
        with refused("advance it first"):
            call()
    with refused("not heard of its last step"):
        server.step(IDLE, ("a", [5]))


def test_a_step_that_the_device_missed_leaves_no_rejected_draft(server):
    server.pool.trim("a", 1)
    server.pool.reserve("a", 1)
    server.pool.advance("a", [9])
    with refused("does not hold the row's tokens"):
        server.step(("a", [4]), IDLE)


def test_a_trim_that_the_pool_missed(server):
    server.cache = jkv.trim(server.cache, [1, 0])
    with refused("pool was not told"):
        server.step(IDLE, ("a", [4]))


def test_a_row_that_is_left_out_loses_the_pages_that_go_to_another(server):
    server.pool.close("a")
    server.pool.open("b")
    server.cache = jkv.set_pages(server.cache, server.table(["b"], [3]), rows=[1])
    server.write([], [7, 8, 9])
    assert server.cache.lengths.tolist() == [3, 3] and np.isnan(jkv.read(server.cache)[1][0, :3]).all()
    for uses_the_row in (lambda: jkv.attend(server.cache, numbered([0], [0])[0]), lambda: jkv.to_payload(server.cache)):
        with refused("row 0.*lacks"):
            uses_the_row()


def test_sizes_and_names_are_checked(server):
    for pool, field in ((jkv.PagePool(6, 2), "page_size"), (jkv.PagePool(7, 4), "num_pages")):
        with refused("takes both from the caches", field):
            jkv.set_pages(server.cache, pool.table([None, None]))
    with refused("only one line"):
        server.pool.table(["a", "a"])
    server.pool.open("b")
    with refused("out of pages"):
        server.pool.prepare(server.cache, ["a", "b"], [9, 16], 4)
    assert server.pool.free_pages == 5
    for rows in ([1, 1], [0, 2], [-2, 1]):
        with refused("out of range, or named twice", "rows"):
            jkv.set_pages(server.cache, server.pool.table(["a", None]), rows=rows)
    with refused("plain table needs lengths", "lengths"):
        jkv.set_pages(server.cache, np.asarray(server.first_table))


def test_a_table_serves_as_an_array(server):
    table = server.first_table
    assert table.tolist() == np.asarray(table).tolist() == jnp.asarray(table).tolist() == [[0, -1, -1], [-1] * 3]
    assert (table.shape, len(table), table[0, 0], (table >= 0).sum(), np.max(table)) == ((2, 3), 2, 0, 1, 0)
    assert jax.jit(lambda table: jnp.sum(table + 1) + table[0, 1])(table) == 0


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.slow
def test_a_pool_serves_its_own_shard():
    server = Server(placement=jkv.Placement(jax.make_mesh((2, 2), ("data", "model")), "data", "model"))
    pools = [jkv.PagePools(server.cache, shard=i) for i in range(2)]
    for pool in pools:
        pool.open("r")
        pool.reserve("r", 2)
    first, second = (pool.table(["r"])[SPEC.retention] for pool in pools)
    for table, rows in ((np.concatenate([second, first]), None), (first, [1])):
        with refused("another batch shard"):
            jkv.set_pages(server.cache, table, rows=rows)
    cache = jkv.set_pages(server.cache, np.concatenate([second, first]), rows=[1, 0])
    out, cache = jkv.attend_packed(cache, *(x[0] for x in numbered([1, 3, 5])), [0, 2, 3], rows=[1, 0])
    assert out[:, 0, 0].tolist() == [1, 2, 5] and held(cache) == [[5], [1, 3]]
    with refused("shard"):
        jkv.PagePools(server.cache, shard=2)


@pytest.mark.usefixtures("unrated")
def test_exact_tokens_follow_a_request():
    server = Server(spec := make_spec(jkv.Full(12), "4bit", exact=jkv.Exact(1, 3), rollback=1))
    _, k, v = random_qkv(np.random.default_rng(0), spec, 2, 7)
    for name in "ab":
        server.pool.open(name)
    server.cache = jkv.update(jkv.set_pages(server.cache, server.table(["a", "b"], [7, 7])), k, v)
    for name in "ab":
        server.pool.advance(name, range(7))
    expected = jkv.read(server.cache)[0]

    def keys_after(*requests):
        server.cache = jkv.set_pages(server.cache, server.table(requests, [0, 0]))
        return jkv.read(server.cache)[0]

    assert_same(keys_after("b", "a"), expected[::-1])
    keys_after(None, None)
    assert_same(keys_after("a", None)[0], expected[0])
    server.pool.fork("a", "c")
    server.pool.reserve("c", 1)
    assert_same(keys_after("a", "c")[1], expected[0])
    server.pool.trim("a", 1)
    assert_same(keys_after("a", "c")[0, 3:6], k[0, 3:6])


@pytest.mark.slow
def test_random_requests_match_a_plain_model():
    outcomes = Simulation(seed=0).run(60)
    assert all(outcomes[kind] for kind in ("hits", "loads", "forks", "pre-emptions"))


@pytest.mark.slow
def test_a_slip_is_right_or_refused():
    outcomes = Simulation(seed=1, slips=0.8).run(400)
    assert outcomes["right"] > 1000 and outcomes["refused None"]  # some slips show only in the next step
    assert sum(outcomes[f"refused {slip}"] > 0 for slip in SLIPS) >= 5


def test_a_fork_may_move_into_the_row_in_which_its_parent_went_on():
    cache = jkv.init_paged(make_spec(jkv.Window(6)), 1, num_pages=8, page_size=4)
    pools = jkv.PagePools(cache)

    def step(cache, request, tokens):
        cache, table = pools.prepare(cache, [request], [len(tokens)])
        out, cache = jkv.attend(jkv.set_pages(cache, table), *numbered(tokens))
        pools.advance(request, tokens)
        return float(out[0, -1].mean()), cache

    pools.open("parent")
    _, cache = step(cache, "parent", [1, 2, 3, 4, 5, 6, 7, 8])
    pools.fork("parent", "child")
    _, cache = step(cache, "parent", [50, 50])
    assert step(cache, "child", [9])[0] == pytest.approx(6.5)
