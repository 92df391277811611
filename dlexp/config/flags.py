"""The flags that a printed command needs in order to find the user's own config files."""

import os


def config_flags(config_dir: str | os.PathLike[str] | None, config_name: str) -> list[str]:
    """Return `--config-dir` and `--config-name` with their values, unless they are the defaults."""
    flags = ["--config-dir", os.path.abspath(config_dir)] if config_dir else []
    if config_name != "config":
        flags += ["--config-name", config_name]
    return flags
