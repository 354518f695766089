"""Where jkv keeps what it can work out again."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("jkv", appauthor=False)
