"""`check` inside traced programs, and the faults that only it can tell of."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkv
from tests.support import COLLECTIVES, held, make_spec, means, numbered, random_qkv, refused, slow

TOKEN = numbered([1], [2])
OVERFLOW = r"layer 0, row 0 \(length 4, Full\(capacity=4\)\): overflow"


@pytest.fixture(autouse=True)
def forget_failures():
    """JAX would raise a failed program's error again as the process ends."""
    yield
    jax._src.dispatch.runtime_tokens.clear()


def step(cache):
    return jkv.attend(cache, *TOKEN)[1]


def checked_step(cache):
    jkv.check(cache := step(cache))
    return cache


PROGRAMS = {
    "jit": lambda cache, n: jkv.check(cache := jax.lax.fori_loop(0, n, lambda _, x: step(x), cache)) or cache,
    "while_loop": lambda cache, n: jax.lax.fori_loop(0, n, lambda _, x: checked_step(x), cache),
    "scan": lambda cache, n: jax.lax.scan(
        lambda x, i: (jax.lax.cond(i < n, checked_step, lambda x: x, x), None), cache, jnp.arange(6)
    )[0],
}


@pytest.mark.parametrize("name", ["jit", "while_loop", slow("scan")])
def test_a_program_that_drops_its_cache_still_fails_with_the_cause(name):
    program = jax.jit(lambda n: PROGRAMS[name](jkv.init(make_spec(jkv.Full(4)), 2), n).lengths)
    assert program(4).tolist() == [4, 4]
    with pytest.raises(jax.errors.JaxRuntimeError, match=OVERFLOW):
        program(5).block_until_ready()


def test_the_host_is_called_only_where_there_is_something_to_report(monkeypatch):
    cache, calls = jkv.init(make_spec(jkv.Full(4)), 2), []
    assert "callback" not in jax.jit(step).lower(cache).as_text()
    monkeypatch.setattr("jkv.cache.faults._report", lambda *_: calls.append(1))
    program, counts = jax.jit(lambda cache: checked_step(cache)), []
    for _ in range(5):
        cache = jax.block_until_ready(program(cache))
        counts.append(len(calls))
    assert counts == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(("part", "number"), [(1, np.nan), (2, np.inf), (2, -np.inf)])
def test_a_number_that_is_not_finite_is_a_fault_of_its_row_alone(part, number):
    cache, tokens = jkv.init(make_spec(jkv.Full(4)), 2), [x.copy() for x in TOKEN]
    tokens[part][1, 0, 0, 5] = number
    with refused("row 1.*NaN or infinite"):
        jkv.update(cache, *tokens[1:])
    out, flagged = jax.jit(jkv.attend)(cache, *tokens)
    assert held(flagged) == [[1], []] and np.isnan(means(out)).tolist() == [[False], [True]]
    for use in (jkv.check, jkv.to_payload):
        with refused("row 1.*NaN or infinite"):
            use([flagged])
    jkv.check(jkv.reset(flagged, [False, True]))


def test_the_cause_is_told_before_the_nan_that_it_gave_to_other_layers():
    full = jkv.update(empty := jkv.init(make_spec(jkv.Full(4)), 2), *numbered(range(4), range(4))[1:])
    out, full = jax.jit(jkv.attend)(full, *TOKEN)
    with refused("layer 2, row 0.*overflow"):
        jkv.check({"10": jax.jit(jkv.attend)(empty, out, out, out)[1], "2": full})


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_nan_in_one_devices_head_is_heard_though_the_step_has_no_collective(kind):
    placement = jkv.Placement(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), "data", "model")
    cache = jkv.init(spec := make_spec(jkv.Full(4), heads=2), 2, placement=placement)
    q, k, v = random_qkv(np.random.default_rng(0), spec, 2, 1)
    k[1, 0, 1, 3] = np.nan
    tokens = jax.device_put((q, k, v), jax.NamedSharding(placement.mesh, jax.P("data", None, "model")))
    program = jax.jit(jkv.attend).lower(cache, *tokens).compile()
    assert not re.search(COLLECTIVES, program.as_text())
    for use in (lambda: jkv.check(program(cache, *tokens)[1]), lambda: jkv.attend(cache, *tokens)):
        with refused("row 1.*NaN or infinite"):
            use()
    checked = jax.jit(lambda cache: jkv.check(cache) or cache.lengths)
    checked(cache).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"row 1.*NaN or infinite"):
        checked(program(cache, *tokens)[1]).block_until_ready()


@pytest.mark.parametrize(
    ("retention", "preset"), [(jkv.Window(8), "dense"), slow(jkv.Window(128), "4bit"), slow(jkv.Chunked(8), "4bit")]
)
def test_a_ring_takes_back_one_token_by_default(retention, preset):
    spec, count = make_spec(retention, preset), 2 * retention.span + 1
    q, k, v = random_qkv(np.random.default_rng(0), spec, 1, count)
    whole, cache = jkv.attend(jkv.init(spec, 1), q, k, v)
    (shorter,), _ = jkv.restore(jkv.to_payload([jkv.trim(cache, 1)]))
    np.testing.assert_allclose(jkv.attend(shorter, q[:, -1:], k[:, -1:], v[:, -1:])[0], whole[:, -1:], atol=1e-4)
    with refused("trim refused"):
        jkv.trim(shorter, 1)
