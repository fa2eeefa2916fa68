"""Where opforge keeps what it has compiled and measured."""

import os
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    """Returns the folder, which need not exist. An unknown home folder raises RuntimeError."""
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return Path(chosen).expanduser()
    # Without a home folder the "~" is left in place, and must not become a folder's name.
    return platformdirs.user_cache_path("opforge").expanduser()
