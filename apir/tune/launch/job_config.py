"""Settings as dotted keys in a copy of the job's own config.

YAML is changed as a tree of nodes, so what is not set keeps its spelling, quotes and tags for the job's reader.
"""

from __future__ import annotations

import copy
import difflib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from apir.errors import Error, warn
from apir.formats.documents import compose, read_bytes, without_repeats, yaml_for


class JobConfig:
    def __init__(self, path: Path) -> None:
        """It is read once, so an edit during the search does not reach later trials."""
        self.path, self._is_json, self._data = path, yaml_for(path) is None, read_bytes(path)

    def with_values(self, values: Mapping[str, Any], warns: bool = False) -> str:
        """With `warns`, a key that the config lacks gets a warning. It is added in either case."""
        tree = _JsonTree if self._is_json else _YamlTree
        try:
            root = tree.read(self._data, str(self.path))
            for key, value in values.items():
                root = self._set(tree, root, key.split("."), 0, tree.leaf(value), warns)
            return tree.write(root)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise Error(f"cannot read {self.path}: {error}") from None

    def _set(
        self, tree: type[_JsonTree | _YamlTree], node: Any, names: list[str], depth: int, leaf: Any, warns: bool
    ) -> Any:
        """A changed copy, since an alias may share the node."""
        if depth == len(names):
            return leaf
        key, name, children = ".".join(names), names[depth], tree.children(node)
        if children is None or (tree.is_list(node) and name not in children):
            holder = ".".join(names[:depth]) or "the file"
            raise Error(f"cannot set {key} in {self.path}: {holder} has no place for {name!r}")
        if warns and name not in children:
            close = difflib.get_close_matches(name, children, 1)
            warn(f"{self.path} has no key {key}, so it is added" + (f"; did you mean {close[0]}?" if close else ""))
        child = children.get(name, tree.leaf({}))
        return tree.replaced(node, name, self._set(tree, child, names, depth + 1, leaf, warns and name in children))


class _JsonTree:
    @staticmethod
    def read(data: bytes, what: str) -> Any:
        return json.loads(data, object_pairs_hook=partial(without_repeats, what))

    @staticmethod
    def write(root: Any) -> str:
        return json.dumps(root, indent=2) + "\n"

    @staticmethod
    def leaf(value: Any) -> Any:
        return value

    @staticmethod
    def is_list(node: Any) -> bool:
        return isinstance(node, list)

    @staticmethod
    def children(node: Any) -> dict[str, Any] | None:
        if isinstance(node, list):
            return {str(index): each for index, each in enumerate(node)}
        return node if isinstance(node, dict) else {} if node is None else None

    @staticmethod
    def replaced(node: Any, name: str, child: Any) -> Any:
        if isinstance(node, list):
            return [*node[: int(name)], child, *node[int(name) + 1 :]]
        return (node or {}) | {name: child}


class _YamlTree:
    @staticmethod
    def read(data: bytes, what: str) -> Any:
        return compose(data, what, yaml.SafeLoader, allows_repeats=True) or _YamlTree.leaf({})

    @staticmethod
    def write(root: Any) -> str:
        return str(yaml.serialize(root, Dumper=yaml.SafeDumper, allow_unicode=True, width=2**20))

    @staticmethod
    def leaf(value: Any) -> Any:
        return yaml.representer.SafeRepresenter().represent_data(value)

    @staticmethod
    def is_list(node: Any) -> bool:
        return bool(node.id == "sequence")

    @staticmethod
    def children(node: Any) -> dict[str, Any] | None:
        if node.id == "sequence":
            return _JsonTree.children(node.value)
        if node.id == "scalar":
            return {} if node.tag.endswith(":null") else None
        merged = [value for key, value in node.value if key.tag.endswith(":merge")]
        bases = [base for each in merged for base in (each.value if each.id == "sequence" else [each])]
        inherited = {
            name: child for base in reversed(bases) for name, child in (_YamlTree.children(base) or {}).items()
        }
        return inherited | {str(key.value): value for key, value in node.value}

    @staticmethod
    def replaced(node: Any, name: str, child: Any) -> Any:
        changed = _YamlTree.leaf({}) if node.id == "scalar" else copy.copy(node)
        if changed.id == "sequence":
            changed.value = _JsonTree.replaced(changed.value, name, child)
        elif any(key.value == name for key, _ in changed.value):
            changed.value = [(copy.copy(key), child if key.value == name else old) for key, old in changed.value]
        else:
            changed.value = [*changed.value, (_YamlTree.leaf(name), child)]
        return changed
