"""The files in data/mlx were written by the mlx-lm release in their name, from seeded random data."""

import jax
import numpy as np
import pytest

import jkv
from tests.support import DATA, held, join_safetensors, make_spec, numbered, random_qkv, refused, split_safetensors

FILES = DATA / "mlx"
NAMES = [path.name.removesuffix(".expected.npz") for path in sorted(FILES.glob("*.npz")) if "empty" not in path.name]
RING, QUANTIZED = "rot_keep4_overlong-mlxlm0.31.3", "quant_b4_g32_f16-mlxlm0.31.3"
NEW_RING, PLAIN = "rot_keep4_wrapped-mlxlm0.32.2", "kv_metadata-mlxlm0.31.3"


def path_of(name):
    return FILES / f"{name}.safetensors"


def assert_expected(caches, name):
    expected = np.load(FILES / f"{name}.expected.npz")
    for i, cache in enumerate(caches):
        keys, values, positions = map(np.asarray, jkv.read(cache))
        length, retention = int(expected[f"offset_{i}"]), cache.spec.retention
        seen = positions[0][positions[0] >= 0]
        assert cache.lengths.tolist() == [length]
        assert {t for t in range(length) if t < retention.keep or t >= retention.first_visible(length)} <= set(seen)
        slots = [expected[f"positions_{i}"].tolist().index(t) for t in seen]
        np.testing.assert_array_equal(np.float32(keys[:, : len(seen)]), expected[f"keys_{i}"][:, slots])
        np.testing.assert_array_equal(np.float32(values[:, : len(seen)]), expected[f"values_{i}"][:, slots])


@pytest.mark.parametrize("name", NAMES)
def test_files_give_their_expected_values_and_survive_a_save(name, tmp_path):
    caches, metadata = jkv.mlx.load(path_of(name))
    assert_expected(caches, name)
    assert isinstance(caches[0].key_format.encoding, jkv.Affine) == name.startswith("quant")
    jkv.mlx.save(tmp_path / "cache", caches, metadata=metadata)
    again, same_metadata = jkv.mlx.load(tmp_path / "cache")
    assert same_metadata == metadata and jkv.to_payload(again) == jkv.to_payload(caches)


def test_capacity_like_and_empty_layers():
    caches, metadata = jkv.mlx.load(path_of(PLAIN))
    assert metadata["clé"] == "a.b.c" and caches[0].spec.retention == jkv.Full(2048)
    assert jkv.mlx.load(path_of(PLAIN), capacity=50)[0][0].spec.retention == jkv.Full(50)
    with refused("do not fit", "capacity"):
        jkv.mlx.load(path_of(PLAIN), capacity=2)
    assert jkv.mlx.load(path_of("kv_empty-mlxlm0.32.2"))[0] == [None, None]
    like = jax.eval_shape(lambda: [jkv.init(make_spec(jkv.Window(4), "4bit"), 2)] * 2)
    assert [cache.lengths.tolist() for cache in jkv.mlx.load(path_of("kv_empty-mlxlm0.32.2"), like=like)[0]] == [
        [0, 0]
    ] * 2
    with refused("layer 0.*like has"):
        jkv.mlx.load(path_of(PLAIN), like=like)


def as_swift(name):
    """As mlx-swift-lm's source would write it."""
    metadata, tensors = split_safetensors(path_of(name).read_bytes())
    for i in range(2):
        fields = [metadata.pop(key) for key in sorted(metadata) if key.startswith(f"0.{i}")]
        if name == RING:
            fields = [*fields[:2], "256", *fields[2:], "requested"]
        if name == QUANTIZED:
            fields = ["256", *fields]
            tensors |= {f"{i}.{3 * side + j}": tensors.pop(f"{i}.{side}.{j}") for side in range(2) for j in range(3)}
        metadata |= {f"0.{i}.{j}": field for j, field in enumerate(fields)}
    return metadata, tensors


@pytest.mark.parametrize("name", [PLAIN, RING, QUANTIZED])
def test_the_swift_layout(name, tmp_path):
    (tmp_path / "cache").write_bytes(join_safetensors(*as_swift(name)))
    assert_expected(jkv.mlx.load(tmp_path / "cache")[0], name)


def scalar(value):
    return {"dtype": "I32", "shape": [], "data": np.int32(value).tobytes()}


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "message"),
    [
        ("other_cachelist-mlxlm0.31.3", {}, {}, "layer 0.*CacheList"),
        (PLAIN, {"2.1": "TurboQuantKVCache"}, {}, "layer 1.*rotation is not in the file"),
        (PLAIN, {"2.0": "__mlx_lm_state_v1__:KVCache"}, {}, "model state"),
        (PLAIN, {"2.1": None}, {}, "none of the 1 layers"),
        (PLAIN, {"0.1": None}, {}, "layer 1.*meta_state"),
        (PLAIN, {}, {"1.1": None}, "layer 1.*2 arrays"),
        (PLAIN, {}, {"1.2": scalar(0)}, "layer 1.*2 arrays"),
        (PLAIN, {}, {"1.1": scalar(0)}, r"layer 1.*\[batch, heads, rows, dim\]"),
        (RING, {"0.1.3": None}, {}, "layer 1.*4 or 5 or 6 fields, got 3"),
        (RING, {"0.1.2": "many"}, {}, "layer 1.*offset"),
        (RING, {"0.1.3": "999"}, {}, "layer 1.*idx"),
        (RING, {"0.1.1": "4"}, {}, "layer 1.*max_size"),
        (QUANTIZED, {"0.1.2": "8"}, {}, "layer 1.*bits=8"),
        (QUANTIZED, {"0.1.1": "64"}, {}, "layer 1.*group_size=64"),
        (QUANTIZED, {"0.1.0": "9999"}, {}, "layer 1.*offset"),
        (QUANTIZED, {}, {"1.0.2": None, "1.1.2": None}, "layer 1.*without biases"),
        (NEW_RING, {}, {"1.5": None}, "layer 1.*missing"),
        (NEW_RING, {}, {"1.4": scalar(999)}, "layer 1.*needs more than"),
        ("kv_k24_v8-mlxlm0.32.2", {}, {"0.2": scalar(257)}, "layer 0.*offset"),
        ("chunked_trimmed_then_fed-mlxlm0.31.3", {"0.0.1": "250"}, {}, "ChunkedKVCache does not say how many tokens"),
    ],
)
def test_what_cannot_be_opened_is_refused_by_name(name, metadata, tensors, message, tmp_path):
    parts = (old | new for old, new in zip(split_safetensors(path_of(name).read_bytes()), (metadata, tensors)))
    (tmp_path / "cache").write_bytes(
        join_safetensors(*({k: v for k, v in part.items() if v is not None} for part in parts))
    )
    with refused(message):
        jkv.mlx.load(tmp_path / "cache")


def test_each_loader_points_to_the_other(tmp_path):
    with refused("jkv.mlx.load"):
        jkv.load(path_of(PLAIN))
    jkv.save(tmp_path / "cache", jkv.init(make_spec(jkv.Full(4)), 1))
    with refused("jkv.load"):
        jkv.mlx.load(tmp_path / "cache")


def test_what_mlx_has_no_class_for_is_saved_decoded(tmp_path):
    spec = make_spec(jkv.Window(24, keep=2), "4bit", "bfloat16", rollback=3)
    cache = jkv.update(jkv.init(spec, 2), *random_qkv(np.random.default_rng(0), spec, 2, 40)[1:])
    jkv.mlx.save(tmp_path / "cache", [cache, None, jkv.init(spec, 2)])
    (decoded, *empty), _ = jkv.mlx.load(tmp_path / "cache")
    assert empty == [None, None]
    for actual, expected in zip(jkv.read(decoded), jkv.read(cache)):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=2**-7, atol=1e-6)
    with refused("share one length"):
        jkv.mlx.save(tmp_path / "cache", [jkv.trim(cache, [0, 1])])


def test_decoding_goes_on_after_a_load(tmp_path):
    cache = jkv.update(jkv.init(make_spec(jkv.Window(3, keep=1)), 1), *numbered(range(9))[1:])
    jkv.mlx.save(tmp_path / "cache", [cache])
    assert held(jkv.update(jkv.mlx.load(tmp_path / "cache")[0][0], *numbered([9])[1:])) == [[0, 7, 8, 9]]
