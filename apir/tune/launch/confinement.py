"""How this machine keeps a trial from changing the user's files."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from apir.driver.cache.folder import location
from apir.errors import Error
from apir.tune.launch.config import Config
from apir.tune.launch.keeper import SCRATCH_VARIABLE
from apir.tune.sandbox import confine

WAYS = ("overlay", "redirect") if sys.platform == "linux" else ("redirect",)


class Confinement:
    def __init__(self, config: Config) -> None:
        self._directory = config.directory
        caches = _caches(os.environ | dict(config.env) | dict(config.trial.env))
        found = [(config.directory / Path(each).expanduser()).resolve() for each in caches]
        apart = [each for each in found if each.is_dir() and not config.directory.is_relative_to(each)]
        self._writable = [*config.writable, *apart]

    def prefix(self, folder: Path) -> list[str]:
        """What goes before the command of a trial that has this folder for itself."""
        return self._command(self._way, folder) if Path("/") not in self._writable else []

    def _command(self, way: str, *more: Path) -> list[str]:
        writable = [str(each.resolve()) for each in (*self._writable, *more)]
        return [sys.executable, "-I", "-S", confine.__file__, way, json.dumps(writable)]

    @cached_property
    def _way(self) -> str:
        causes = []
        for way in WAYS:
            with tempfile.TemporaryDirectory(prefix="apir-") as scratch:
                command, env = [*self._command(way), "true"], os.environ | {SCRATCH_VARIABLE: scratch}
                tried = subprocess.run(command, cwd=self._directory, env=env, capture_output=True, text=True)
            if not tried.returncode:
                return way
            causes += tried.stderr.splitlines()[-1:]
        raise Error(
            f"this machine cannot keep a trial from changing your files ({'; '.join(causes)}). That needs Landlock "
            "or user namespaces, as from Linux 5.13. If trials may write anywhere, give trial.writable: [/]"
        )


def _caches(env: Mapping[str, str]) -> list[str]:
    """Of downloads and of compiled code. Each trial would otherwise fill them again."""
    home = env.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face, hub = env.get("HF_HOME", f"{home}/huggingface"), env.get("TORCH_HOME", f"{home}/torch")
    usual = {
        "HF_HUB_CACHE": f"{hugging_face}/hub",
        "HF_DATASETS_CACHE": f"{hugging_face}/datasets",
        "HF_XET_CACHE": f"{hugging_face}/xet",
        "HF_MODULES_CACHE": f"{hugging_face}/modules",
        "TORCH_EXTENSIONS_DIR": f"{home}/torch_extensions",
        "TRITON_CACHE_DIR": "~/.triton/cache",
    }
    return [
        *(env.get(name) or path for name, path in usual.items()),
        f"{hub}/hub",
        *filter(None, [location(), env.get("TORCHINDUCTOR_CACHE_DIR")]),
    ]
