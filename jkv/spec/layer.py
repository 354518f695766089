"""The description of one layer's cache, and the named presets."""

import dataclasses
import types
from collections.abc import Mapping
from typing import NamedTuple

from jax.typing import DTypeLike

from jkv.encodings import Dense, Encoding, Fp8, RotatedInt, TurboQuantPolar
from jkv.errors import expect_type, freeze, integer, one_of
from jkv.spec.format import Format
from jkv.spec.retention import Retention

MAX_DIM = 4096


@dataclasses.dataclass(frozen=True)
class Exact:
    """The `first` tokens of the text and a query's `recent` ones are also kept unquantized."""

    first: int = 1
    recent: int = 16

    def __post_init__(self) -> None:
        freeze(self, first=integer("first", self.first), recent=integer("recent", self.recent))


class Preset(NamedTuple):
    keys: Encoding
    values: Encoding
    exact: Exact | None = None

    def applied(self, spec: "CacheSpec", dtype: DTypeLike | None = None) -> "CacheSpec":
        keys = Format(spec.key_format.dtype if dtype is None else dtype, self.keys)
        values = Format(spec.value_format.dtype if dtype is None else dtype, self.values)
        return dataclasses.replace(spec, key_format=keys, value_format=values, exact=self.exact)


# What a model decides about its cache, whatever the formats and the retention.
SHAPE_FIELDS = ("num_kv_heads", "head_dim", "value_dim", "latent")

# A released preset never changes its meaning.
PRESETS: Mapping[str, Preset] = types.MappingProxyType(
    {
        "dense": Preset(Dense(), Dense()),
        "fp8": Preset(Fp8(), Fp8()),
        "8bit": Preset(RotatedInt(8), RotatedInt(8)),
        "k8v4": Preset(RotatedInt(8), RotatedInt(4), Exact()),
        "4bit": Preset(RotatedInt(4), RotatedInt(4), Exact()),
        "3bit": Preset(RotatedInt(3), RotatedInt(3), Exact()),
        "turbo4": Preset(TurboQuantPolar(4), TurboQuantPolar(4)),
    }
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One layer's cache. An invalid spec cannot be built.

    Attributes:
        num_kv_heads: The number of key and value heads.
        head_dim: The length of a key, and of a query.
        retention: Which tokens a query sees: `Full`, `Window` or `Chunked`.
        value_dim: The length of a value; None means `head_dim`.
        key_format: The logical dtype of keys, and how they are stored.
        value_format: The same for values.
        exact: The tokens that are also kept unquantized, if any.
        rollback: How many tokens `trim` can take back from a `Window` or `Chunked` cache; one after any write.
        latent: Whether a token's value is the first `value_dim` elements of its key. It is then stored once,
            in `key_format`, and calls pass no `v`.
    """

    num_kv_heads: int
    head_dim: int
    retention: Retention
    value_dim: int | None = None
    key_format: Format = Format("float32")  # noqa: RUF009
    value_format: Format = Format("float32")  # noqa: RUF009
    exact: Exact | None = None
    rollback: int = 0
    latent: bool = False

    def __post_init__(self) -> None:
        freeze(self, num_kv_heads=integer("num_kv_heads", self.num_kv_heads, 1))
        freeze(self, head_dim=integer("head_dim", self.head_dim, 1, MAX_DIM))
        freeze(self, rollback=integer("rollback", self.rollback))
        if self.value_dim is not None:
            # Both spellings of equal dims give one spec, and so one trace.
            value_dim = integer("value_dim", self.value_dim, 1, MAX_DIM)
            freeze(self, value_dim=None if value_dim == self.head_dim else value_dim)
        expect_type("retention", self.retention, Retention, "Full, Window or Chunked")
        expect_type("exact", self.exact, Exact | None, "Exact or None")
        expect_type("key_format", self.key_format, Format, "a Format")
        expect_type("value_format", self.value_format, Format, "a Format")
        expect_type("latent", self.latent, bool, "True or False")
        if self.latent:
            integer("value_dim", value_dim_of(self), 1, self.head_dim)
            freeze(self, value_format=self.key_format)
        self.key_format.encoding.check_dim("head_dim", self.head_dim)
        self.value_format.encoding.check_dim("value_dim", value_dim_of(self))

    def with_preset(self, name: str, dtype: DTypeLike | None = None) -> "CacheSpec":
        """This spec with a preset's formats and exact tokens. `dtype=None` keeps the logical dtypes."""
        return PRESETS[one_of("preset", name, PRESETS)].applied(self, dtype)


def value_dim_of(spec: CacheSpec) -> int:
    return spec.value_dim or spec.head_dim
