"""The one exception, the faults that a row can carry, and argument checks that raise."""

import enum
from collections.abc import Collection
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# Positions are int32; the margin lets a kernel look one block past the end without wrapping.
MAX_LENGTH = 2**31 - 2**20

NOISE_REMEDY = (
    "jkv.fit calibrates every layer and chooses formats that suit the model. Without it, only "
    '"8bit", "k8v4", "4bit" and "3bit" calibrate themselves, best through attend, and not in small pages'
)

Choice = TypeVar("Choice")


class KVCacheError(ValueError):
    """Any input that jkv refuses. `field` names what was wrong."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class Fault(int, enum.Enum):
    """Why a row stopped. Traced code cannot raise, so it records one of these instead. 0 is no fault."""

    field: str
    cause: str

    NOT_FINITE = "k", "a key or a value is NaN or infinite"
    OVERFLOW = "capacity", "overflow: the new tokens do not fit the capacity"
    BAD_TRIM = "n", "trim refused: n is negative or greater than the length"
    DEEP_TRIM = "rollback", "trim refused: it needs overwritten tokens; give the CacheSpec a larger rollback"
    BAD_INDEX = "rows", "row index out of range, or named twice"
    CALIBRATION = "calibration", "insert refused: the two caches have different calibrations"
    TOKENS_LOST = "retention", "tokens that are needed have been overwritten and are lost"
    NO_PAGE = "table", "the row needs a page that its table lacks"
    SHARED_PAGE = "table", "the row would write a shared page; give it its own with copy_pages"
    BAD_PAGE = "table", "page id out of range, copied to twice, or of another batch shard"
    BAD_LENGTH = "lengths", "the length is negative or past the capacity"
    MASK = "mask", "the mask is not causal, so a cache cannot honour it; see jkv.flax.padding"
    UNWRITTEN_PAGE = (
        "table",
        "a page does not hold the row's tokens; a step was skipped or refused, or with a plain table a copy was: "
        "copy_pages comes before set_pages",
    )
    LATE_COPY = "pages", "a page would be copied onto itself; copy_pages comes before set_pages"
    BAD_VALID = "valid", "valid must hold booleans or 0 and 1, got other numbers"
    BAD_MASK = "mask", "mask must hold booleans or 0 and 1, got other numbers"
    BAD_DEPTHS = "depths", "a depth is negative, or not below the call's number of tokens"
    BAD_SCALE = "scale", "scale must be finite"
    BAD_SOFTCAP = "softcap", "softcap must be finite and above 0"
    BAD_CALIBRATION = "calibration", "calibration must be finite, with a positive key_scale"
    KEY_RANGE = "k", "a finite key overflows the cache's dtype; use a wider one"
    VALUE_RANGE = "v", "a finite value overflows the cache's dtype; use a wider one"
    BAD_LAYER = "layer", "layer index out of range"
    BAD_STARTS = ("query_starts", "query_starts must not be negative, decrease, or pass the last token; see jkv.resume")
    TOO_FEW_TOKENS = (
        "q",
        "the row holds too few tokens for queries without k and v; update it first, or for cross-attention pass "
        "causal=False; mark an idle row's queries as not valid",
    )
    TOO_NOISY = (
        "key_format",
        f"the errors of this cache's formats wreck attention on this model; {NOISE_REMEDY}. "
        "With calibration=False this is only a warning",
    )
    UNRESERVED = (
        "table",
        "the row would write more than its pool has reserved, or the pool has not heard of its last step; "
        "each step needs reserve, a new table and advance",
    )
    POOL_NOT_TRIMMED = "table", "the row was trimmed, and its pool was not told; call the pool's trim too"
    STALE_TABLE = "table", "the table is older than one that the row has had; ask the pool for a new one"
    NO_LENGTHS = "lengths", "a plain table needs lengths, or a new request could continue the row's old text"
    OTHER_LENGTHS = "lengths", "lengths differ from those of the pool's table; leave them out"
    BAD_SCORES = "scores", "evict refused: the score of a token is NaN"
    BAD_KEEP = "keep", "evict refused: keep is below the exact tokens or 1, or above the new capacity"
    DROPPED = "n", "the call goes back past a token that evict has dropped"
    HAS_GAPS = "retention", "a row that has dropped tokens fits only a contiguous Full cache"

    def __new__(cls, *described: Any) -> "Fault":
        """From the field that was wrong, and the cause. Faults are numbered from 1, and a later one outranks."""
        fault = int.__new__(cls, number := len(cls.__members__) + 1)
        fault._value_, (fault.field, fault.cause) = number, described
        return fault

    def error(self, where: str = "") -> KVCacheError:
        return KVCacheError(f"{where}: {self.cause}" if where else self.cause, self.field)

    def where(self, condition: ArrayLike, otherwise: ArrayLike = 0) -> Array:
        """Fault codes for rows: this one where `condition` holds."""
        return jnp.where(condition, jnp.int32(self), otherwise)


def integer(field: str, value: object, least: int = 0, most: int = MAX_LENGTH) -> int:
    """`value` as a Python int within bounds."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise KVCacheError(f"{field} must be an integer, got {value!r:.80}", field)
    if not least <= value <= most:
        raise KVCacheError(f"{field} must be between {least} and {most}, got {value}", field)
    return int(value)


def one_of(field: str, value: object, choices: Collection[Choice]) -> Choice:
    """The member of `choices` that equals `value`."""
    if isinstance(value, str | int | np.integer) and not isinstance(value, bool):
        for choice in choices:
            if choice == value:
                return choice
    raise KVCacheError(f"{field} must be one of {', '.join(map(str, choices))}; got {value!r:.80}", field)


def expect_type(field: str, value: object, kind: Any, description: str) -> None:
    if not isinstance(value, kind):
        raise KVCacheError(f"{field} must be {description}, got {value!r:.80}", field)


def freeze(instance: object, **fields: object) -> None:
    """Stores checked values on a frozen dataclass that is being built."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
