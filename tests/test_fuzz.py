"""Seeded mutations of real files. JKV_FUZZ_RUNS sets how many, for a long run."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

import jkv
from tests.support import join_safetensors, sealed, split_safetensors

RUNS = int(os.environ.get("JKV_FUZZ_RUNS", "600"))
DATA = Path(__file__).parent / "data"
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


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header, mutate_description])
def test_jkv_files(mutate):
    rng, seeds = random.Random(0), [path.read_bytes() for path in sorted(DATA.glob("v[0-9]/*.safetensors"))]
    for _ in range(RUNS):
        seed = rng.choice(seeds)
        try:
            caches, metadata = jkv.restore(mutate(rng, seed), limits=LIMITS)
        except jkv.KVCacheError:
            continue
        again = jkv.to_payload(caches, metadata=metadata)
        jkv.restore(again)
        if mutate is not mutate_description:  # without new checksums, only harmless damage may pass
            assert split_safetensors(again) == split_safetensors(seed)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header, mutate_mlx_fields])
def test_mlx_files(mutate, tmp_path):
    rng, seeds = random.Random(0), [path.read_bytes() for path in sorted(DATA.glob("mlx/*.safetensors"))]
    for _ in range(RUNS):
        (path := tmp_path / "cache").write_bytes(mutate(rng, rng.choice(seeds)))
        try:
            caches, _ = jkv.mlx.load(path, limits=LIMITS)
        except jkv.KVCacheError:
            continue
        if any(caches):  # whatever opens is a valid cache
            assert len(jkv.restore(jkv.to_payload(caches))[0]) == len(caches)
