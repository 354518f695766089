"""The names that files know encodings by, and the trial that a user's encoding passes before it is saved."""

import contextlib
import dataclasses
import functools
import json
from typing import Any, TypeVar

import jax
import numpy as np

from jkv import reference
from jkv.calibration.basis import roundtrip
from jkv.create.empty import init
from jkv.encodings import ENCODINGS, Encoding
from jkv.errors import KVCacheError, expect_type
from jkv.spec.format import Format
from jkv.spec.layer import CacheSpec
from jkv.spec.retention import Full
from jkv.step.attend import attend
from jkv.step.read import read

Kind = TypeVar("Kind", bound=type[Encoding])

_REGISTERED: dict[str, type[Encoding]] = {}
_TRIAL_DIMS = (64, 128, 256)
_TRIAL_TOKENS = 16


def register_encoding(cls: Kind, name: str | None = None) -> Kind:
    """Lets files hold an encoding of your own. Call it in every program that saves or loads one.

    It checks that a cache gives back what `roundtrip` does. A class that needs arguments is checked when it is saved.

    Args:
        cls: A frozen dataclass that derives from `Encoding`. Its fields hold what JSON can, or tuples of that.
        name: What files call it; by default the name of the class.

    Returns:
        `cls`, so that this can be a decorator.
    """
    if not (isinstance(cls, type) and issubclass(cls, Encoding)):
        raise KVCacheError(f"cls must be a subclass of Encoding, got {cls!r:.80}", "cls")
    name = cls.__name__ if name is None else name
    expect_type("name", name, str, "a string")
    holder = known_encodings().get(name, cls)
    # A notebook that runs a cell again defines the same class anew.
    if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__) or (name in ENCODINGS) != (
        cls in ENCODINGS.values()
    ):
        raise KVCacheError(f"the name {name!r} cannot go to {cls.__qualname__}: one of the two is taken", "name")
    if cls.__abstractmethods__:
        raise KVCacheError(f"{cls.__qualname__} lacks {', '.join(sorted(cls.__abstractmethods__))}", "cls")
    if name not in ENCODINGS:
        defaults = ((field.default, field.default_factory) for field in dataclasses.fields(cls))
        if (dataclasses.MISSING, dataclasses.MISSING) not in defaults:
            _try_at_some_dim(Format("float32", cls()))
        _REGISTERED[name] = cls
    return cls


def known_encodings() -> dict[str, type[Encoding]]:
    return ENCODINGS | _REGISTERED


def encoding_json(format: Format, dim: int) -> dict[str, Any]:
    """What a file says of an encoding. One that could not be loaded again raises."""
    encoding, kind = format.encoding, type(format.encoding)
    if not (names := [name for name, known in known_encodings().items() if known is kind]):
        raise KVCacheError(f"{kind.__qualname__} cannot be saved before jkv.register_encoding has named it", "encoding")
    if names[0] in _REGISTERED:
        _trial(format, dim)
    return {"kind": names[-1], **_fields(encoding)}


def from_fields(kind: type[Encoding], fields: dict[str, Any]) -> Encoding:
    def hashable(value: Any) -> Any:
        return tuple(map(hashable, value)) if isinstance(value, list) else value

    try:
        encoding = kind(**{name: hashable(value) for name, value in fields.items()})
        hash(encoding)
    except KVCacheError:
        raise
    except Exception as error:  # a user's class may raise anything
        raise KVCacheError(f"{kind.__qualname__} refuses the fields {fields!r:.80}: {error}", "encoding") from None
    return encoding


def _fields(encoding: Encoding) -> dict[str, Any]:
    return {field.name: getattr(encoding, field.name) for field in dataclasses.fields(encoding)}


def _try_at_some_dim(format: Format) -> None:
    for dim in _TRIAL_DIMS:
        try:
            format.encoding.check_dim("dim", dim)
        except KVCacheError:
            continue
        return _trial(format, dim)


def _trial(format: Format, dim: int) -> None:
    encoding, name, copy = format.encoding, type(format.encoding).__qualname__, None
    with contextlib.suppress(TypeError, ValueError):
        copy = from_fields(type(encoding), json.loads(json.dumps(_fields(encoding), allow_nan=False)))
    if copy != encoding or "kind" in _fields(encoding) or vars(encoding).keys() - vars(copy).keys():
        raise KVCacheError(
            f"{name} must be a frozen dataclass with fields that JSON keeps, none called kind", "encoding"
        )
    try:
        error = _disagreement(format, dim)
    except Exception as failure:
        raise KVCacheError(f"{name} fails in a cache of dim {dim}: {failure!r:.300}", "encoding") from failure
    if not error < 0.02:
        raise KVCacheError(
            f"a cache of {name} is {error:.0%} off from roundtrip; see that codes fit code_bits, "
            "that signed and num_scales are right, and that levels honours its axis",
            "encoding",
        )


@functools.cache
def _disagreement(format: Format, dim: int) -> float:
    retention = Full(_TRIAL_TOKENS)
    spec = CacheSpec(num_kv_heads=1, head_dim=dim, retention=retention, key_format=format, value_format=format)
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, _TRIAL_TOKENS, 1, dim)).astype(format.dtype)

    @jax.jit
    def both(q: Any, k: Any, v: Any) -> list[tuple[Any, Any]]:
        _, cache = attend(init(spec, 1, backend="xla", calibration=False), q, k, v)
        expected = reference.attention(spec, q, k, v, learns=False)
        return [(read(cache)[0], roundtrip(k, format)), (attend(cache, q)[0], expected)]

    pairs = [np.asarray(pair, np.float64) for pair in both(q, k, v)]
    return float(np.max([np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in pairs]))
