"""Seeded mutations of real files. JKV_FUZZ_RUNS sets how many, for a long run."""

import functools
import json
import os
import random

import numpy as np
import pytest

import jkv
from tests.support import DATA, join_safetensors, sealed, split_safetensors

RUNS = int(os.environ.get("JKV_FUZZ_RUNS", "600"))
LIMITS = jkv.Limits(memory_bytes=2**26)
VALUES = [0, 1, 2, 3, 8, 64, -1, 2**20, 2**31 - 2**20, 2**31, 10**30, 1.5, True]
VALUES += [None, "", "x", "\ud800", "²", [], [0], {}]
VALUES += ["Full", "Window", "Affine", "float16", "None", "none", "scalar", "F32", "BF16", "U32", "BOOL", "I64"]
VALUES += ["KVCache", "RotatingKVCache", "ChunkedKVCache", "QuantizedKVCache"]


def mutate_json(rng, node):
    places = []

    def walk(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                walk(parent[key])

    walk(node)
    parent, key = rng.choice(places)
    other = rng.choice(places)
    if rng.random() < 0.15:
        del parent[key]
    elif isinstance(parent[key], int) and rng.random() < 0.5:
        parent[key] += rng.choice([-2, -1, 1, 2])
    else:
        parent[key] = json.loads(json.dumps(rng.choice([*VALUES, *[other[0][other[1]]] * 10])))


def mutate_bytes(rng, payload):
    at = rng.randrange(rng.choice([len(payload), int.from_bytes(payload[:8], "little")]))
    return payload[:at] + rng.randbytes(rng.choice([0, 1, 1, 4])) + payload[at + rng.choice([1, 1, 4, 10**9]) :]


def mutate_header(rng, payload):
    start = 8 + int.from_bytes(payload[:8], "little")
    mutate_json(rng, header := json.loads(payload[8:start]))
    return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + payload[start:]


def mutate_description(rng, payload):
    metadata, tensors = split_safetensors(payload)
    mutate_json(rng, description := json.loads(metadata["description"]))
    return sealed(metadata | {"description": json.dumps(description)}, tensors)


def mutate_mlx_fields(rng, payload):
    metadata, tensors = split_safetensors(payload)
    for _ in range(rng.choice([1, 1, 2, 3])):
        name, number = (
            rng.choice(list(tensors)),
            rng.choice([0, 1, 2, 3, 4, 5, 8, 12, 16, 20, 32, 256, -1, 2**31 - 2**20]),
        )
        if rng.random() < 0.5:
            metadata[rng.choice(list(metadata))] = str(rng.choice([number, rng.choice(VALUES)]))
        elif tensors[name]["shape"] == []:
            tensors[name]["data"] = np.int32(number).tobytes()
        else:
            axis = rng.randrange(len(tensors[name]["shape"]))
            for each in rng.choice([[name], list(tensors)]):
                if len(shape := tensors[each]["shape"]) > axis:
                    shape[axis], tensors[each]["data"] = max(number, 0), b""
                    if size := np.prod(shape, dtype=object):
                        tensors[each]["data"] = b"\1" * min(size * int(tensors[each]["dtype"][-2:]) // 8, 2**20)
    return join_safetensors(metadata, tensors)


def survivors(opened, seeds, mutate, runs=RUNS):
    """Each mutation that is not refused, as its seed and what it opens to. Refusing everything, or nothing, fails."""
    for seed in seeds:
        opened(seed)
    rng, refusals = random.Random(0), 0
    for _ in range(runs):
        seed = rng.choice(seeds)
        try:
            result = opened(mutate(rng, seed))
        except jkv.KVCacheError:
            refusals += 1
        else:
            yield seed, result
    # Checksums leave changed bytes next to no way through, while changed fields are sometimes harmless.
    assert runs // 2 < refusals and (refusals < runs or mutate is mutate_bytes)


@functools.cache
def saved_again(payload):
    caches, metadata = jkv.restore(payload)
    return jkv.to_payload(caches, metadata=metadata)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header, mutate_description])
def test_jkv_files(mutate):
    seeds = [path.read_bytes() for path in sorted(DATA.glob("v[0-9]/*.safetensors"))]
    for seed, (caches, metadata) in survivors(functools.partial(jkv.restore, limits=LIMITS), seeds, mutate):
        again = jkv.to_payload(caches, metadata=metadata)
        jkv.restore(again)
        if mutate is not mutate_description:  # without new checksums, only harmless damage may pass
            assert again == saved_again(seed)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header, mutate_mlx_fields])
def test_mlx_files(mutate, tmp_path):
    def opened(payload):
        (tmp_path / "cache").write_bytes(payload)
        return jkv.mlx.load(tmp_path / "cache", limits=LIMITS)[0]

    paths = sorted(DATA.glob("mlx/*.safetensors"))
    seeds = [path.read_bytes() for path in paths if not path.name.startswith("other_")]  # which is refused as it is
    for _, caches in survivors(opened, seeds, mutate):
        if any(caches):  # whatever opens is a valid cache
            assert len(jkv.restore(jkv.to_payload(caches))[0]) == len(caches)
