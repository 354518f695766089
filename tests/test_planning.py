import dataclasses

import jax
import pytest

import jkv
from jkv.units import parse_bytes, parse_count
from tests.support import HAS_GPU_KERNELS, make_spec, refused

ENCODINGS = [jkv.Dense(), jkv.Fp8(), jkv.RotatedInt(3), jkv.TurboQuantPolar(2), jkv.Affine(5, 32)]


def real_bytes(build):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(build)))


def test_a_default_dense_ring_is_planned_four_bytes_wide():
    spec = jkv.CacheSpec(num_kv_heads=2, head_dim=64, retention=jkv.Window(512))
    assert jkv.kv_bytes_for(spec.key_format, (512, 2, 64)) == 4 * 512 * 2 * 64
    assert jkv.plan(spec, 1).total_bytes == jkv.init(spec, 1).nbytes == 2 * 4 * 512 * 2 * 64 + 24


@pytest.mark.parametrize("backend", ["xla", "tpu", "gpu"] if HAS_GPU_KERNELS else ["xla", "tpu"])
@pytest.mark.parametrize("retention", [jkv.Full(1000), jkv.Window(300, keep=4), jkv.Chunked(77)])
def test_planned_bytes_are_real_bytes(retention, backend):
    specs = [
        make_spec(retention, heads=3, dim=96, value_dim=32, rollback=5, exact=exact) for exact in (None, jkv.Exact())
    ]
    specs = [
        dataclasses.replace(spec, key_format=jkv.Format("float16", keys), value_format=jkv.Format("float32", values))
        for spec in specs
        for keys, values in zip(ENCODINGS, ENCODINGS[1:] + ENCODINGS[:1])
    ]
    assert jkv.plan(specs, 3, backend=backend).total_bytes == real_bytes(
        lambda: [jkv.init(s, 3, backend=backend) for s in specs]
    )


def test_caches_are_planned_as_they_are():
    spec = make_spec(jkv.Full(1000), "4bit")

    def build():
        return jax.vmap(lambda: jkv.init(spec, 2), axis_size=3)(), jkv.init_paged(spec, 4, num_pages=7)

    assert jkv.plan(jax.eval_shape(build)).total_bytes == real_bytes(build)
    with refused("batch_size"):
        jkv.plan(spec)


def test_a_plan_says_what_fits_a_budget():
    def plan(tokens, rows):
        return jkv.plan([make_spec(jkv.Window(512), "4bit"), make_spec(jkv.Full(tokens), "4bit")], rows)

    tokens, rows = plan(4096, 2).max_tokens("1 GiB"), plan(4096, 2).max_rows(2**30)
    assert plan(tokens, 2).total_bytes <= 2**30 < plan(tokens + 256, 2).total_bytes
    assert plan(4096, rows).total_bytes <= 2**30 < plan(4096, rows + 1).total_bytes
    assert plan(4096, 2).max_tokens(100) == plan(4096, 2).max_rows(100) == 0


def test_a_plan_prints_as_a_table():
    plan = jkv.plan([make_spec(jkv.Full(4096), "8bit", "bfloat16", dim=128)] * 2, 1)
    assert " ".join(str(plan).splitlines()[-1].split()) == "2 in all 1.0 MiB 1.0 MiB 31.1 KiB 2.1 MiB 0.515"
    assert "<th>overhead</th>" in plan._repr_html_()


def test_sizes_as_people_type_them():
    assert {parse_bytes(text) for text in ("1.5GiB", "1.5 gib", "1536M", "1,610,612,736 bytes", " 1.5G ")} == {3 << 29}
    assert parse_bytes("16 GB") == parse_bytes("16e9") == 16 * 10**9
    assert {parse_count(text) for text in ("32k", "32K", "32,768", "32_768", "32 768 tokens")} == {32768}
    for text in ("", "-1", "1,5k", "32GB", "1.5", "lots"):
        with refused("expected"):
            parse_count(text)
