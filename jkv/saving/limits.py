import dataclasses

from jkv.errors import KVCacheError, freeze, integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a file may ask of a restore. Pass larger ones for files that you trust."""

    header_bytes: int = 16 * 2**20
    nesting: int = 32  # of the pytree, and of the metadata
    layers: int = 4096
    memory_bytes: int = 64 * 2**30  # of the restored caches, unless `like` sets their size

    def __post_init__(self) -> None:
        freeze(self, **{name: integer(name, value, 1, 2**63) for name, value in vars(self).items()})


def enforce(limits: Limits, name: str, needed: int) -> None:
    if needed > (limit := getattr(limits, name)):
        raise KVCacheError(
            f"the file needs {name}={needed}, past the limit of {limit}; if you trust it, pass larger jkv.Limits", name
        )
