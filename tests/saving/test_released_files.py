"""Files of each released format version must open in every later release. Never regenerate them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import jkv
from jkv.encodings import ENCODINGS
from jkv.encodings.polar import _CENTROIDS
from jkv.spec.retention import RETENTIONS
from tests.model import documented_rotation
from tests.support import DATA, assert_close, assert_same, held, make_spec, split_safetensors

FILES = sorted(DATA.glob("v1/*.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_version_1_opens(path):
    cache, metadata = jkv.load(path)
    expected = np.load(path.with_suffix(".npz"))
    assert metadata == {"name": path.stem}
    for name, actual in zip(("keys", "values", "positions"), jkv.read(cache)):
        rounding = 2 * float(jnp.finfo(cache.key_format.dtype).eps)
        np.testing.assert_allclose(np.float32(actual), expected[name], rtol=rounding, atol=1e-5)
    assert jkv.trim(cache, cache.spec.rollback).lengths.tolist() == [21, 1]


@pytest.mark.parametrize("name", ["latent", "hybrid", "five-and-six-bits"])
def test_version_2_opens(name):
    caches, _ = jkv.load(path := DATA / "v2" / f"{name}.safetensors")
    expected, cache = np.load(path.with_suffix(".npz")), caches["attention"]
    for field, actual in zip(("keys", "values", "positions"), jkv.read(cache)):
        np.testing.assert_allclose(actual, expected[field], atol=1e-5)
    assert np.float32(caches.get("state", 0)).tolist() == expected["state"].tolist()
    assert np.float32(cache.calibration.query_axes).tolist() == expected["axes"].tolist()
    assert split_safetensors(jkv.to_payload(caches)) == split_safetensors(path.read_bytes())


def opened(path):
    """The cache, once it has been seen to hold what it held when it was saved, and to survive another save."""
    (cache, _), expected = jkv.load(path), np.load(path.with_suffix(".npz"))
    assert_same(jkv.read(jkv.restore(jkv.to_payload(cache))[0]), jkv.read(cache))
    return cache, expected


def test_version_3_opens_and_its_rows_go_on():
    """The short row was still to learn, and does so by today's rule. Its tokens are all exact."""
    cache, expected = opened(DATA / "v3" / "learning.safetensors")
    for field, actual in zip(("keys", "values", "positions"), jkv.read(cache)):
        np.testing.assert_allclose(actual, expected[field], atol=1e-5)
    out, cache = jkv.attend(cache, expected["q"], expected["k"], expected["v"], valid=expected["valid"])
    assert (np.abs(out - expected["out"]).mean((1, 2, 3)) < [1e-4, 0.01]).all()
    assert_same(jkv.reset(cache, [True] * len(out)).calibration, jkv.init(cache.spec, 1).calibration)


def test_a_file_with_dropped_tokens_opens():
    cache, expected = opened(DATA / "v3" / "dropped.safetensors")
    for actual, own in zip(jkv.read(cache), expected.values()):
        np.testing.assert_allclose(actual, own, atol=1e-5)
    assert cache.lengths.tolist() == [40, 9]


def test_version_4_opens_and_its_short_run_completes_its_sample():
    cache, expected = opened(path := DATA / "v4" / "runs.safetensors")
    for field, actual in zip(("keys", "values", "positions"), jkv.read(cache)):
        np.testing.assert_allclose(actual, expected[field], atol=1e-4)
    assert_close(jkv.attend(cache, *(expected[name] for name in "qkv"))[0], expected["out"], cache.spec, tipped=0.3)
    assert split_safetensors(jkv.to_payload(cache)) == split_safetensors(path.read_bytes())
    with safetensors.safe_open(path, "numpy") as file:
        decoded = documented_decode(
            file, "keys", {"dtype": "float32", "encoding": {"kind": "RotatedInt", "bits": 4}}, 16
        )
        means = np.float64(file.get_tensor("0.keys.means").view(jnp.bfloat16)) @ documented_rotation(16).T
    np.testing.assert_allclose(
        (decoded[0, :200] + means[0, :2].repeat(128, 0)[:200])[1:], expected["keys"][0, 1:200, 0], atol=1e-4
    )


@pytest.mark.parametrize("name", ["v1-of-128", "v2"])
def test_a_page_of_128_tokens_opens_in_a_pool_that_learns(name):
    cache = jkv.init_paged(make_spec(jkv.Full(256), "4bit", dim=16), 1, num_pages=2)
    cache = jkv.import_pages(cache, [1], [(DATA / "pages" / f"{name}.safetensors").read_bytes()])
    keys = jkv.read(jkv.set_pages(cache, [[1]], [128]))[0]
    np.testing.assert_allclose(keys[0, :128], np.load(DATA / "pages" / f"{name}.npy"), atol=1e-4)


@pytest.mark.parametrize("path", FILES[::4], ids=lambda path: path.stem)
def test_a_file_that_needs_nothing_new_stays_version_1(path):
    cache, metadata = jkv.load(path)
    assert split_safetensors(jkv.to_payload(cache, metadata=metadata)) == split_safetensors(path.read_bytes())


def test_a_page_of_version_1_opens():
    payload, spec = (
        (DATA / "pages" / "v1.safetensors").read_bytes(),
        make_spec(jkv.Full(16), "4bit", exact=jkv.Exact(1, 0)),
    )
    cache = jkv.import_pages(jkv.init_paged(spec, 1, num_pages=2, page_size=8), [1], [payload])
    assert held(jkv.set_pages(cache, [[1]], [8])) == [list(range(8))]


def test_the_files_cover_every_encoding_and_retention():
    specs = [jkv.load(path)[0].spec for path in FILES]
    covered = {(type(f.encoding), type(s.retention)) for s in specs for f in (s.key_format, s.value_format)}
    assert covered == {(encoding, retention) for encoding in ENCODINGS.values() for retention in RETENTIONS.values()}


def documented_decode(file, side, format, dim):
    """`[heads, tokens, dim]`, by docs/file-format.md alone."""
    encoding, dtype = format["encoding"], jnp.dtype(format["dtype"])
    kind, bits = encoding["kind"], encoding.get("bits", 8 * encoding.get("nbytes", 1))
    words, codes, shift, e = file.get_tensor(f"0.{side}.codes").swapaxes(1, 2).astype(np.int64), 0, 0, np.arange(dim)
    for width in (w for w in (32, 16, 8, 4, 2, 1) if bits & w):
        rows = -(-dim * width // 32)
        codes = codes | (words[..., e % rows] >> e // rows * width & 2**width - 1) << shift
        words, shift = words[..., rows:], shift + width
    if kind == "Dense":
        return np.float64(codes.astype(f"uint{bits}").view(dtype))
    scales = np.ascontiguousarray(file.get_tensor(f"0.{side}.scales").swapaxes(1, 2))
    if kind == "Affine":
        step, bias = (scales.view(dtype)[..., i::2].repeat(encoding["group_size"], -1) for i in (0, 1))
        return np.float64(codes.astype(dtype) * step + bias)
    gain, negative = np.float64(scales.view(jnp.bfloat16)), codes >> bits - 1
    if kind == "Fp8":
        return np.float64(codes.astype(np.uint8).view(jnp.float8_e4m3fn)) * gain
    if kind == "RotatedInt":
        levels = codes - negative * 2**bits + (0.5 if bits < 8 else 0)
    else:
        levels = np.array(_CENTROIDS[bits])[codes % 2 ** (bits - 1)] * (1 - 2 * negative)
    x = levels * gain @ documented_rotation(dim).T
    if side == "keys":
        x = x * file.get_tensor("0.calibration.key_scale")[:, None] + file.get_tensor("0.calibration.key_mean")[:, None]
    return x


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_documented_format_is_enough_to_read_a_file(path):
    expected = np.load(path.with_suffix(".npz"))
    with safetensors.safe_open(path, "numpy") as file:
        (layer,) = json.loads(file.metadata()["description"])["layers"]
        spec = layer["spec"]
        keep, exact = spec["retention"].get("keep", 0), spec["exact"] or {"first": 0, "recent": 0}
        rows = list(enumerate(layer["lengths"]))
        held = [(b, t) for b, length in rows for t in range(length) if t < keep or t >= layer["oldest"][b]]
        copied = [(b, t) for b, t in held if t < exact["first"] or t >= layer["oldest_exact"][b]]
        for side, format, dim in (("keys", "key_format", "head_dim"), ("values", "value_format", "value_dim")):
            decoded = documented_decode(file, side, spec[format], spec[dim] or spec["head_dim"])
            for (b, slot), t in np.ndenumerate(expected["positions"]):
                if t >= 0:
                    is_exact = (b, t) in copied and (t < exact["first"] or t >= layer["lengths"][b] - exact["recent"])
                    vector = (
                        file.get_tensor(f"0.{side}.exact")[:, copied.index((b, t))]
                        if is_exact
                        else decoded[:, held.index((b, t))]
                    )
                    rounding = float(jnp.finfo(spec[format]["dtype"]).eps)
                    np.testing.assert_allclose(np.float64(vector), expected[side][b, slot], rtol=rounding, atol=1e-5)
