"""A pass's option comes from its own field or, where that is None, from the options of `apir.compile`."""

from typing import Any, cast

from apir.ir.module import Module
from apir.ir.pass_manager import Pass


def option(a_pass: Pass, module: Module, name: str, default: Any = None) -> Any:
    """The module records the value, so that later passes see the same one."""
    options = cast(dict[str, Any], module.options)
    if (own := getattr(a_pass, name)) is not None:
        options[name] = own
    return options.get(name, default)
