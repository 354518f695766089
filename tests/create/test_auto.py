"""`"auto"` works wherever XLA would. Here it is told that the machine has an accelerator, which is lowered for."""

import math
import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jkv
from benchmarks.chips import step_shapes
from jkv import backends
from jkv.create import empty as create
from tests.model import Model
from tests.support import HAS_GPU_KERNELS, assert_close, assert_reads_like, make_spec, pair, random_qkv, refused

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu" or jax.device_count() < 4, reason="needs four CPU devices"),
    pytest.mark.filterwarnings("error:jkv's"),
]

SPEC = make_spec(jkv.Full(128), "dense", "bfloat16", heads=2, dim=16)
UNDECODABLE = make_spec(jkv.Full(512), dim=16, **pair(jkv.TurboQuantPolar(8), jkv.Dense()))
LOWERING = {"tpu": ("tpu", "@tpu_custom_call"), "gpu": ("cuda", "@mosaic_gpu")}
both_kinds = pytest.mark.parametrize("chip", backends.PALLAS[: 1 + HAS_GPU_KERNELS], indirect=True)


@pytest.fixture
def chip(request, monkeypatch):
    name = getattr(request, "param", "tpu")
    monkeypatch.setattr(backends, "first_device", lambda _: types.SimpleNamespace(platform=name))
    monkeypatch.setattr(create, "is_trusted", lambda _: True)
    backends.warn_once.cache_clear()
    return name


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def step(cache, *tokens):
    out, cache = jkv.attend(cache, *tokens)
    return out, cache, jkv.read(cache, size=8)


def has_kernels(chip, function, backend="auto", mesh=None):
    shapes, (platform, call) = step_shapes(SPEC, backend), LOWERING[chip]
    placed = jax.jit(function, **({"in_shardings": jax.NamedSharding(mesh, jax.P())} if mesh else {}))
    return call in placed.trace(*shapes).lower(lowering_platforms=(platform,)).as_text()


def by_rows(mesh, axes):
    return jax.shard_map(step, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"), axis_names=axes)


@both_kinds
def test_one_device_and_a_shard_map_over_all_axes_keep_the_kernels(chip):
    mesh = mesh_of(AxisType.Auto)
    assert has_kernels(chip, step) and has_kernels(chip, by_rows(mesh, {"data", "model"}), mesh=mesh)


@both_kinds
@pytest.mark.parametrize(("kind", "manual"), [(AxisType.Auto, ""), (AxisType.Explicit, ""), (AxisType.Auto, "data")])
def test_a_program_that_the_compiler_partitions_takes_xla_with_one_warning(chip, kind, manual):
    with jax.set_mesh(mesh := mesh_of(kind)), pytest.warns(UserWarning, match="several devices.*Placement") as caught:
        assert not has_kernels(chip, by_rows(mesh, {manual}) if manual else step, mesh=mesh)
    assert len(caught) == 1


@both_kinds
def test_a_named_back_end_asks_for_a_placement(chip):
    with refused("Placement", "placement"):
        has_kernels(chip, step, chip, mesh_of(AxisType.Auto))


@pytest.mark.slow
def test_xla_stands_in_for_the_kernels_on_the_hosts_cpus(chip):
    spec, rng = make_spec(jkv.Window(20, keep=2), "8bit", dim=16, exact=jkv.Exact(1, 16)), np.random.default_rng(0)
    rows = jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("data"))
    cache, model = jax.device_put(jkv.init(spec, 2), rows), Model(spec, 2)
    for count in (32, 1):
        tokens = random_qkv(rng, spec, 2, count)
        out, cache = jkv.attend(cache, *tokens)
        assert_close(out, model.attend(*tokens), spec)
    assert cache.backend == chip
    assert_reads_like(cache, model)
    assert jax.tree.structure(jkv.restore(jkv.to_payload(cache))[0]) == jax.tree.structure(cache)


def test_64_bit_mode_takes_xla_whenever_it_begins(chip):
    shapes = step_shapes(SPEC, "auto")
    with jax.enable_x64(), pytest.warns(UserWarning, match="jax_enable_x64") as caught:
        assert jkv.init(SPEC, 1).backend == "xla"
        assert "@tpu_custom_call" not in jax.jit(step).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("chip", "dim", "page_size", "reason"),
    [
        ("tpu", 16, 16, "page_size that is a multiple of 128, got 16"),
        ("gpu", 24, 128, "multiples of 16" if HAS_GPU_KERNELS else "jax 0.11.2 or later"),
    ],
    indirect=["chip"],
)
def test_it_says_once_why_it_gives_up_the_kernels(chip, dim, page_size, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        for spec in (make_spec(jkv.Full(64), dim=dim), make_spec(jkv.Window(8), dim=dim)):
            assert jkv.init_paged(spec, 1, num_pages=4, page_size=page_size).backend == "xla"
    assert len(caught) == 1


def test_it_says_nothing_on_a_cpu(monkeypatch):
    monkeypatch.setattr("jkv.backends.cpu.library.missing", lambda: "its kernel was not built")
    assert jkv.init(SPEC, 1).backend == "xla"


def test_the_environment_overrides_auto_alone(chip, monkeypatch):
    monkeypatch.setenv("JKV_BACKEND", "xla")
    assert jkv.init(SPEC, 1).backend == jkv.init(UNDECODABLE, 1).backend == "xla"
    monkeypatch.setenv("JKV_BACKEND", "cuda")
    assert jkv.init(SPEC, 1, backend="tpu").backend == "tpu"
    with refused("JKV_BACKEND must be one of", "JKV_BACKEND"):
        jkv.init(SPEC, 1)


def test_convert_leaves_the_kernels_for_a_format_that_they_lack(chip):
    spec, pool = make_spec(jkv.Full(512), dim=16), {"num_pages": 2, "page_size": 256}
    _, k, v = random_qkv(np.random.default_rng(0), spec, 1, 512)
    cache = jkv.update(jkv.set_pages(jkv.init_paged(spec, 1, **pool), [[1, 0]]), k, v)
    with pytest.warns(UserWarning, match="cannot decode"):
        converted = jkv.convert(cache, UNDECODABLE)
    assert jax.tree.structure(converted) == jax.tree.structure(jkv.init_paged(UNDECODABLE, 1, **pool))
    np.testing.assert_array_equal(jkv.read(converted)[1], v)
    with refused("cannot decode", "backend"):
        jkv.convert(jkv.init(spec, 1, backend="tpu"), UNDECODABLE)


@pytest.mark.parametrize("page_size", [0, 16])
def test_xla_takes_eight_turns_a_layer_on_a_tpu_and_scatters_whole_tiles(page_size):
    spec = make_spec(jkv.Full(8192), "4bit", "bfloat16", heads=8, dim=128)
    cache, *tokens = step_shapes(spec, "xla", 16)
    if page_size:
        cache = jax.eval_shape(lambda: jkv.init_paged(spec, 16, num_pages=8192, page_size=page_size, backend="xla"))
    text = jax.jit(jkv.attend).trace(cache, *tokens).lower(lowering_platforms=("tpu",)).as_text()
    operands = re.findall(r"dot_general.*, tensor<([\dx]+)xf32>\) ->", text)
    keys_a_turn = max(math.prod(map(int, shape.split("x"))) for shape in operands) // (8 * 128)
    assert 16 * 8192 / keys_a_turn == 8
    codes = "x".join(map(str, cache._codes.shape))
    assert set(re.findall(rf"}}\) : \(tensor<{codes}xi32>, .*x(\d+)xi32>\) ->", text)) == {str(cache._layout.tile)}


@pytest.mark.parametrize("page_size", [0, 4])
def test_xlas_way_on_a_tpu_gives_the_same_results(page_size, monkeypatch):
    """The contiguous ring is shorter than a call, which so meets its tiles twice."""
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *x, default, **others: others.get("tpu", default)(*x))
    spec, rng = make_spec(jkv.Window(13, keep=1), dim=8), np.random.default_rng(0)
    cache, model = jkv.init(spec, 3, backend="xla"), Model(spec, 3)
    if page_size:
        cache = jkv.init_paged(spec, 3, num_pages=60, page_size=page_size, backend="xla")
        cache = jkv.set_pages(cache, rng.permutation(60).reshape(3, 20))
    for counts in ([32, 5, 0], [7, 32, 3], [1, 0, 1], [1, 1, 1]):
        tokens, valid = random_qkv(rng, spec, 3, max(counts)), np.arange(max(counts)) < np.c_[counts]
        out, cache = jkv.attend(cache, *tokens, valid=valid)
        assert_close(out, model.attend(*tokens, valid=valid), spec)
