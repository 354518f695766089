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

Choice = TypeVar("Choice")


class KVCacheError(ValueError):
    """Any input that jkv refuses. `field` names what was wrong."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class Fault(enum.IntEnum):
    """Why a row stopped. Traced code cannot raise, so it records one of these instead. 0 is no fault."""

    OVERFLOW = enum.auto()
    BAD_TRIM = enum.auto()
    DEEP_TRIM = enum.auto()
    BAD_INDEX = enum.auto()
    CALIBRATION = enum.auto()
    TOKENS_LOST = enum.auto()
    NO_PAGE = enum.auto()
    SHARED_PAGE = enum.auto()
    BAD_PAGE = enum.auto()
    BAD_LENGTH = enum.auto()
    MASK = enum.auto()
    UNWRITTEN_PAGE = enum.auto()
    LATE_COPY = enum.auto()
    BAD_VALID = enum.auto()
    BAD_MASK = enum.auto()
    BAD_DEPTHS = enum.auto()
    BAD_SCALE = enum.auto()
    BAD_SOFTCAP = enum.auto()
    BAD_CALIBRATION = enum.auto()
    KEY_RANGE = enum.auto()
    VALUE_RANGE = enum.auto()
    BAD_LAYER = enum.auto()
    BAD_STARTS = enum.auto()
    TOO_FEW_TOKENS = enum.auto()
    RUIN = enum.auto()
    UNRESERVED = enum.auto()
    UNHEARD = enum.auto()
    STALE_TABLE = enum.auto()
    NO_LENGTHS = enum.auto()
    OTHER_LENGTHS = enum.auto()
    BAD_SCORES = enum.auto()
    BAD_KEEP = enum.auto()
    DROPPED = enum.auto()
    HAS_GAPS = enum.auto()

    def error(self, where: str = "") -> KVCacheError:
        field, cause = _CAUSES[self]
        return KVCacheError(f"{where}: {cause}" if where else cause, field)

    def where(self, condition: ArrayLike, otherwise: ArrayLike = 0) -> Array:
        """Fault codes for rows: this one where `condition` holds."""
        return jnp.where(condition, jnp.int32(self), otherwise)


NOISE_REMEDY = (
    "jkv.fit calibrates every layer and chooses formats that suit the model. Without it, only contiguous caches of "
    '"8bit", "k8v4", "4bit" and "3bit" calibrate themselves'
)
_CAUSES = {
    Fault.RUIN: (
        "key_format",
        f"the errors of this cache's formats wreck attention on this model; {NOISE_REMEDY}. "
        "With calibration=False this is only a warning",
    ),
    Fault.OVERFLOW: ("capacity", "overflow: the tokens do not fit the capacity"),
    Fault.BAD_TRIM: ("n", "trim refused: n is negative or greater than the length"),
    Fault.DEEP_TRIM: ("rollback", "trim refused: it needs tokens that have left the ring; raise rollback"),
    Fault.BAD_SCORES: ("scores", "evict refused: the score of a token is NaN"),
    Fault.BAD_KEEP: ("keep", "evict refused: keep is below the exact tokens or 1, or above the new capacity"),
    Fault.DROPPED: ("n", "the call goes back among the tokens that evict has thinned out"),
    Fault.HAS_GAPS: ("retention", "a row that has dropped tokens fits only a contiguous Full cache"),
    Fault.BAD_INDEX: ("rows", "row index out of range, or named twice"),
    Fault.CALIBRATION: ("calibration", "insert refused: the two caches have different calibrations"),
    Fault.TOKENS_LOST: ("retention", "tokens that are needed have left the ring and are lost"),
    Fault.NO_PAGE: ("table", "the row needs a page that its table lacks"),
    Fault.SHARED_PAGE: ("table", "the row would write a shared page; give it its own with copy_pages"),
    Fault.BAD_PAGE: ("table", "page id out of range, copied to twice, or of another batch shard"),
    Fault.BAD_LENGTH: ("lengths", "the length is negative or past the capacity"),
    Fault.MASK: ("mask", "the mask is not causal, so a cache cannot honour it; see jkv.flax.padding"),
    Fault.UNWRITTEN_PAGE: (
        "table",
        "a page does not hold the row's tokens; a step was skipped or refused, or with a plain table a copy was: "
        "copy_pages comes before set_pages",
    ),
    Fault.UNRESERVED: (
        "table",
        "the row would write more than its pool has reserved, or the pool has not heard of its last step; "
        "each step needs reserve, a new table and advance",
    ),
    Fault.UNHEARD: ("table", "the row was trimmed, and its pool was not told; call the pool's trim too"),
    Fault.STALE_TABLE: ("table", "the table is older than one that the row has had; ask the pool for a new one"),
    Fault.NO_LENGTHS: ("lengths", "a plain table needs lengths, or a new request could continue the row's old text"),
    Fault.OTHER_LENGTHS: ("lengths", "lengths differ from those of the pool's table; leave them out"),
    Fault.LATE_COPY: ("pages", "a page would be copied onto itself; copy_pages comes before set_pages"),
    Fault.BAD_VALID: ("valid", "valid must hold booleans or 0 and 1, got other numbers"),
    Fault.BAD_MASK: ("mask", "mask must hold booleans or 0 and 1, got other numbers"),
    Fault.BAD_DEPTHS: ("depths", "a depth is negative, or not below the call's number of tokens"),
    Fault.BAD_SCALE: ("scale", "scale must be finite"),
    Fault.BAD_SOFTCAP: ("softcap", "softcap must be finite and above 0"),
    Fault.BAD_CALIBRATION: ("calibration", "calibration must be finite, with a positive key_scale"),
    Fault.KEY_RANGE: ("k", "a finite key overflows the cache's dtype; use a wider one"),
    Fault.VALUE_RANGE: ("v", "a finite value overflows the cache's dtype; use a wider one"),
    Fault.BAD_LAYER: ("layer", "layer index out of range"),
    Fault.BAD_STARTS: (
        "query_starts",
        "query_starts must not be negative, decrease, or pass the last token; see jkv.resume",
    ),
    Fault.TOO_FEW_TOKENS: (
        "q",
        "the row holds too few tokens for queries without k and v; update it first, or for cross-attention pass "
        "causal=False; mark an idle row's queries as not valid",
    ),
}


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
