"""Hugging Face folders, local, at a URL or on the hub: which files hold the weights, and the index of shards."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Any

from apir.checkpoint.formats.arrays import CheckedFile
from apir.checkpoint.formats.rank_files import RankFilesReader
from apir.checkpoint.formats.safetensors import SafetensorsReader
from apir.checkpoint.formats.torch_save import TorchSaveReader
from apir.checkpoint.reader import Chunk, Reader
from apir.errors import Error
from apir.formats.documents import without_repeats
from apir.storage.boxes import Box
from apir.storage.paths import AnyPath, PathLike, names_in, path_of
from apir.storage.safetensors import RANK_FILE

MAX_JSON_BYTES = 100_000_000
HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which `from_pretrained` looks for them."""
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_OTHER_WEIGHTS = ("*.safetensors.index.json", "*.safetensors")
_OF_TORCH_SAVE = (".bin", ".pt", ".pth")


class Folder:
    """What `apir.load_weights` was given. Of a repository on the hub, only the files that are asked for are fetched."""

    def __init__(
        self, given: PathLike, extra_files: Sequence[str], subfolder: str = "", variant: str | None = None, **hub: Any
    ) -> None:
        """`extra_files` may hold more of the model's weights."""
        self._extra_files, self._variant, self._subfolder, self._hub_options = extra_files, variant, subfolder, hub
        path = path_of(given)
        self._repository = given if isinstance(given, str) and _may_be_on_the_hub(given, path) else None
        self._file = None if self._repository or path.is_dir() else CheckedFile.at(path).path
        self.path: AnyPath = path.parent if self._file else path / subfolder

    def __str__(self) -> str:
        return self._repository or str(self._file or self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        """Empty if there is none that is valid."""
        file = self._find("config.json")
        try:
            return _read_json(file) if file else {}
        except Error:
            return {}

    @property
    def quantization(self) -> Any:
        """A model with several parts may have it in the config of its text."""
        configs = (each for each in (self.config, self.config.get("text_config")) if isinstance(each, dict))
        return next(filter(None, (each.get("quantization_config") for each in configs)), None)

    @cached_property
    def adapter_config(self) -> AnyPath | None:
        is_other_file = self._file is not None and self._file.name not in _ADAPTER_WEIGHTS
        return None if is_other_file else self._find("adapter_config.json")

    @cached_property
    def adapter(self) -> tuple[dict[str, Any], Reader]:
        assert self.adapter_config is not None
        if (file := self._file or self._first(_ADAPTER_WEIGHTS)) is None:
            raise Error(f"{self} has adapter_config.json, but lacks {_ADAPTER_WEIGHTS[0]}")
        return _read_json(self.adapter_config), _open_file(file)

    @cached_property
    def weights(self) -> Reader | None:
        """None if it holds only an adapter."""
        names = [] if self._repository or self._file else sorted(names_in(self.path))
        if of_ranks := [self.path / name for name in names if RANK_FILE.fullmatch(name)]:
            return RankFilesReader(self.path, of_ranks)
        named = self.config.get("transformers_weights")
        if isinstance(named, str) and not self._file:
            file: AnyPath | None = self._get(_checked_name(named, self.path / "config.json"))
        elif self._file:
            file = None if self.adapter_config else self._file
        else:
            file = self._first(tuple(map(self._with_variant, _WEIGHTS)))
        if file is None and self.adapter_config:
            return None
        file = file or self._only_file()
        reader = _open_index(file, self._get) if file.suffix == ".json" else _open_file(file)
        extra = [] if self._file else [_open_file(each) for each in map(self._find, self._extra_files) if each]
        return JoinedReader(file, {key: each for each in (reader, *extra) for key in each.tensors}) if extra else reader

    def _with_variant(self, name: str) -> str:
        stem, _, suffix = name.rpartition(".")
        return f"{stem}.{self._variant}.{suffix}" if self._variant else name

    def _first(self, names: tuple[str, ...]) -> AnyPath | None:
        return next(filter(None, map(self._find, names)), None)

    def _only_file(self) -> AnyPath:
        names = [] if self._repository or self._variant else sorted(names_in(self.path))
        for pattern in _OTHER_WEIGHTS:
            found = [name for name in names if fnmatchcase(name, pattern) and not name.startswith(".")]
            if len(found) > 1:
                raise Error(
                    f"{self} has both {found[0]} and {found[1]}; name one file, or add the "
                    "model.safetensors.index.json that lists the shards"
                )
            if found:
                return self.path / found[0]
        if self._repository and not self.config:
            raise Error(f"{self} is no file or folder, and neither the hub nor its cache has weights of that name")
        raise Error(f"{self} has no weights: neither {self._with_variant(_WEIGHTS[0])} nor another file of them")

    def _get(self, name: str) -> AnyPath:
        """A file that must be there. Opening it says so if it is not."""
        if self._repository and (file := self._find(name)) is None:
            raise Error(f"cannot read {name} of {self}: neither the hub nor its cache has it")
        return file if self._repository and file else self.path / name

    def _find(self, name: str) -> AnyPath | None:
        if self._repository is None:
            return file if (file := self.path / name).exists() or file.is_symlink() else None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise Error(f"{self} is no file or folder. For a name on the hub: pip install huggingface_hub") from None
        try:
            found = Path(hf_hub_download(self._repository, name, subfolder=self._subfolder, **self._hub_options))
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise Error(f"{self} is no file or folder, and the hub did not give its {name}: {error}") from error
        # A file lies under the name of its commit, and the others must be of the same one.
        self._hub_options["revision"] = found.parents[len(Path(self._subfolder, name).parts) - 1].name
        return found


def _may_be_on_the_hub(given: str, path: AnyPath) -> bool:
    """A path that is merely wrong is not sent there."""
    is_name = isinstance(path, Path) and 0 < len(given.split("/")) <= 2 and given[:1].isalnum() and "\\" not in given
    return is_name and not path.exists() and path.suffix not in (".safetensors", ".json", *_OF_TORCH_SAVE)


def _open_file(file: AnyPath) -> Reader:
    return TorchSaveReader(file) if file.suffix in _OF_TORCH_SAVE else SafetensorsReader(file)


def _open_index(path: AnyPath, find: Callable[[str], AnyPath]) -> Reader:
    file_of = _read_json(path).get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(file, str) for file in file_of.values()):
        raise Error(f'{path} is not an index of shards: it needs a "weight_map" from tensor names to file names')
    files = {file: _open_file(find(_checked_name(file, path))) for file in sorted(set(file_of.values()))}
    for name, file in file_of.items():
        if name not in files[file].tensors:
            raise Error(f"the index {path} says that {name!r} is in {file}, but it is not")
    readers = {name: each for file, each in files.items() for name in each.tensors if file_of.get(name) == file}
    return JoinedReader(path, readers)


class JoinedReader(Reader):
    """Several files, with the reader of each tensor."""

    def __init__(self, path: AnyPath, readers: dict[str, Reader]) -> None:
        self._readers = readers
        super().__init__(path, {name: reader.tensors[name] for name, reader in readers.items()})
        self.metadata = {key: text for each in dict.fromkeys(readers.values()) for key, text in each.metadata.items()}

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        self._readers[key].read(key, chunk, boxes)

    def file_of(self, key: str) -> AnyPath:
        return self._readers[key].file_of(key)

    def check_readable(self, key: str) -> None:
        self._readers[key].check_readable(key)


def _checked_name(file: str, named_in: AnyPath) -> str:
    """By name alone, because the hub's cache is made of links that lead out of the folder."""
    # Windows's rules know both kinds of slash. In a URL, "::" begins another.
    if PureWindowsPath(file).anchor or "::" in file or ".." in PureWindowsPath(file).parts:
        raise Error(f"{named_in} points outside its folder, to {file!r}")
    return file


def _read_json(path: AnyPath) -> dict[str, Any]:
    file = CheckedFile.at(path)
    if file.size > MAX_JSON_BYTES:
        raise Error(f"{path} has {file.size} bytes, and the limit is {MAX_JSON_BYTES}")
    with file.open() as stream:
        text = stream.read()
    try:
        parsed = json.loads(text, object_pairs_hook=partial(without_repeats, str(path)))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Error(f"{path} is not a JSON object")
    return parsed
