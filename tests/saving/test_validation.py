"""Each field damaged by hand, with the checksums made right again so that its own check is reached."""

import functools
import json
import tracemalloc

import jax
import numpy as np
import pytest

import jkv
from tests.support import compilations, join_safetensors, make_spec, random_qkv, refused, sealed, split_safetensors

GONE = object()


@pytest.fixture(scope="module")
def payload():
    specs = [make_spec(jkv.Full(32), "fp8", dim=8), make_spec(jkv.Window(20, keep=1), "4bit", dim=8, rollback=2)]
    _, k, v = random_qkv(np.random.default_rng(0), specs[0], 2, 30)
    return jkv.to_payload([jkv.update(jkv.init(spec, 2), k, v) for spec in specs], metadata={"a": 1})


def assert_refused(payload, message, field, **options):
    with compilations() as compiled, pytest.MonkeyPatch.context() as patch, refused(message, field):
        patch.setattr(jax, "device_put", lambda *_: pytest.fail("something was put on a device"))
        jkv.restore(payload, **options)
    assert not compiled


def edited(payload, path, value):
    metadata, tensors = split_safetensors(payload)
    description = json.loads(metadata["description"])
    *parents, last = [int(step) if step.isdigit() else step for step in path.split("/")]
    parent = functools.reduce(lambda node, step: node[step], parents, description)
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value
    return sealed(metadata | {"description": json.dumps(description)}, tensors)


def test_the_helpers_here_make_a_valid_file_and_notice_a_trace(payload):
    assert jkv.restore(edited(payload, "metadata/a", 2))[1] == {"a": 2}
    with compilations() as compiled:
        jax.jit(lambda: 1)()
    assert compiled


@pytest.mark.parametrize(
    ("path", "value", "field", "message"),
    [
        ("layers", {}, "layers", "a list"),
        ("layers/1", GONE, "tree", "each of the 1 layers"),
        ("layers/1", 7, "layer", "layer 1.*an object"),
        ("tree", {"list": [0, 0]}, "tree", "once"),
        ("tree", {"set": [0, 1]}, "tree", "integer"),
        ("metadata", [], "metadata", "an object"),
        ("metadata", GONE, "metadata", "lacks"),
        ("extra", 1, "description", "unknown field 'extra'"),
        ("layers/1/name", 1, "name", "layer 1"),
        ("layers/1/spec/rollback", GONE, "rollback", "layer 1"),
        ("layers/1/spec/head_dim", "8", "head_dim", "layer 1.*integer"),
        ("layers/1/spec/head_dim", 16, "1.calibration.key_mean", r"layer 1, .*expected float32 \[1, 16\]"),
        ("layers/1/spec/value_dim", 16, "1.values.codes", "layer 1, values.codes"),
        ("layers/0/spec/num_kv_heads", 2, "0.estimate.noise", "layer 0"),
        ("layers/1/spec/retention/kind", "Spiral", "retention", "layer 1.*Spiral"),
        ("layers/1/spec/retention/size", -1, "size", "layer 1"),
        ("layers/1/spec/retention/keep", 2**31 - 2**20, "retention", "layer 1"),
        ("layers/1/spec/exact", None, "oldest_exact", "layer 1"),
        ("layers/1/spec/exact/first", 2.0, "first", "layer 1"),
        ("layers/1/spec/key_format/dtype", "float64", "dtype", "layer 1: key_format"),
        ("layers/1/spec/key_format/dtype", "float16", "1.keys.exact", "expected float16"),
        ("layers/1/spec/value_format/encoding/kind", "Zip", "encoding", "layer 1: value_format.*Zip"),
        ("layers/1/spec/value_format/encoding/bits", 7, "bits", "layer 1"),
        ("layers/1/spec/value_format/encoding/bits", 8, "1.values.codes", "layer 1"),
        ("layers/0/spec/key_format/encoding", {"kind": "Dense", "nbytes": 2}, "nbytes", "layer 0"),
        ("layers/0/means", True, "means", "layer 0.*can have no"),
        ("layers/1/means", 1, "means", "true or false"),
        ("layers/1/uncalibrated", True, "means", "can have no"),
        ("layers/1/hints", True, "1.queries.exact", "no such tensor"),
        ("layers/1/own_calibrations", [0, 2], "own_calibrations", "between 0 and 1"),
        ("layers/0/spec/retention/capacity", 29, "lengths", "layer 0: row 0.*between 0 and 29"),
        ("layers/0/lengths", [], "lengths", "layer 0"),
        ("layers/0/lengths/1", -1, "lengths", "layer 0: row 1"),
        ("layers/0/oldest", [0], "oldest", "each row"),
        ("layers/0/oldest/0", 1, "oldest", "layer 0: row 0"),
        ("layers/1/oldest/0", 7, "oldest", "between 8 and 11"),
        ("layers/1/oldest/0", 9, "1.keys.codes", "layer 1"),
        ("layers/1/oldest_exact/1", 31, "oldest_exact", "layer 1: row 1"),
    ],
)
def test_a_damaged_description(payload, path, value, field, message):
    assert_refused(edited(payload, path, value), message, field)


def test_each_damaged_tensor(payload):
    metadata, tensors = split_safetensors(payload)
    for name, tensor in tensors.items():
        flipped = tensor | {"data": bytes([tensor["data"][0] ^ 1]) + tensor["data"][1:]}
        assert_refused(
            join_safetensors(metadata, tensors | {name: flipped}), "checksum", None if name == "checksums" else name
        )
        if name != "checksums":
            place = f"layer {name[0]}, {name[2:]}"
            assert_refused(sealed(metadata, {n: t for n, t in tensors.items() if n != name}), place, name)
            assert_refused(sealed(metadata, tensors | {name: tensor | {"shape": [1, *tensor["shape"]]}}), place, name)
    assert_refused(sealed(metadata, tensors | {"2.keys.codes": tensors["0.keys.codes"]}), "layer 2", "2.keys.codes")
    for name, byte in (
        ("1.calibration.key_scale", b"\0"),
        ("1.calibration.key_mean", b"\xff"),
        ("1.keys.means", b"\xff"),
        ("0.estimate.noise", b"\xff"),
    ):
        data = byte * len(tensors[name]["data"])
        assert_refused(sealed(metadata, tensors | {name: tensors[name] | {"data": data}}), "finite", name)


def test_the_checksum_covers_the_description(payload):
    assert_refused(payload.replace(rb"\"a\": 1", rb"\"a\": 2"), "checksum", "description")


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({"version": "5"}, "version", "upgrade jkv"),
        ({"version": "0"}, "version", "must be"),
        ({"format": "pt"}, "format", "no jkv cache"),
        ({"note": ""}, "header", "unknown"),
        ({"description": "{"}, "description", "JSON"),
        ({"description": '{"tree": 0, "tree": 0}'}, "description", "twice"),
        ({"description": "[" * 100_000}, "nesting", "nested"),
    ],
)
def test_a_damaged_header(payload, change, field, message):
    metadata, tensors = split_safetensors(payload)
    assert_refused(sealed(metadata | change, tensors), message, field)


def test_a_damaged_container(payload):
    for length in (0, 5, 100, len(payload) - 1):
        assert_refused(payload[:length], "truncated", None)
    assert_refused(payload + b"\0", "stray", "header")
    assert_refused(payload.replace(b'"U32"', b'"U16"', 1), "takes", None)
    assert_refused(payload.replace(b'"U32"', b'"C32"', 1), "dtype", None)
    assert_refused(payload.replace(b'"data_offsets":[0,', b'"data_offsets":[4,'), "takes", None)
    assert_refused("a path", "bytes", "payload")


@pytest.mark.parametrize("limit", ["header_bytes", "nesting", "layers", "memory_bytes"])
def test_each_limit_refuses_and_can_be_raised(payload, limit):
    payload = edited(payload, "metadata/a", [])
    assert_refused(payload, "jkv.Limits", limit, limits=jkv.Limits(**{limit: 1}))
    assert len(jkv.restore(payload, limits=jkv.Limits(**{limit: 2**20}))[0]) == 2


def test_a_small_file_that_declares_a_terabyte_allocates_nothing():
    empty = jkv.to_payload(jkv.init(make_spec(jkv.Full(8), dim=128), 1))
    huge = edited(empty, "layers/0/spec/retention/capacity", 2**30)
    tracemalloc.start()
    assert_refused(huge, "memory_bytes=10995", "memory_bytes")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(huge) < 1024 and peak < 2**20
