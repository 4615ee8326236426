"""PEFT's adapters: from their files to a model's tensors, by PEFT's own code, which runs on lazy tensors."""

from __future__ import annotations

import contextlib
import copy
import importlib
import re
from collections.abc import Iterable, Mapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from apir.checkpoint.conversion import Conversion, blank_model, is_pretrained, lazy_tensors
from apir.checkpoint.reader import Reader
from apir.errors import Error
from apir.frontend.inner_tensors import inner_tensors
from apir.overrides import original_of, overridden

_WRAPPERS = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")
_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")
"""Settings that change the results but no tensor's shape."""


def adapters_of(model: nn.Module) -> Mapping[str, Any]:
    return getattr(model, "peft_config", {})


def base_of(model: Any) -> nn.Module:
    """It has the adapters' layers in it."""
    return model.get_base_model() if adapters_of(model) and hasattr(model, "get_base_model") else model


def name_in_base(model: nn.Module, name: str) -> str | None:
    """What one of the base model's tensors was called before it got adapters. None if it is theirs."""
    plain = _WRAPPERS.sub("", name)
    return plain if adapters_of(model).keys().isdisjoint(plain.split(".")) else None


def is_own(model: nn.Module, name: str, adapter: str) -> bool:
    """Of a prompt encoder, only what it returns is saved."""
    return adapter in name.split(".") and not adapters_of(model)[adapter].is_prompt_learning


def add_adapter(model: Any, config: dict[str, Any], name: str, where: str) -> None:
    """As `from_pretrained` does."""
    try:
        settings = _peft(where).PeftConfig.from_peft_type(**config)
        with _without_reading_packed_weights():
            if hasattr(model, "get_base_model"):
                model.add_adapter(name, settings)
            else:
                model.add_adapter(settings, name)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the adapter of {where} does not fit the model: {error}") from error


def _without_reading_packed_weights() -> contextlib.AbstractContextManager[None]:
    """DoRA derives its first magnitudes from them, which are overwritten anyway. They may have no values yet."""
    dora = importlib.import_module("peft.tuners.lora.dora").DoraLinearLayer
    update = original_of(dora, "update_layer")

    def update_layer(self: nn.Module, *, base_layer: Any, lora_A: Tensor, **options: Any) -> None:
        if any(map(inner_tensors, base_layer.parameters())):
            sizes = base_layer.in_features, base_layer.out_features
            base_layer = nn.utils.skip_init(nn.Linear, *sizes, device=lora_A.device, dtype=lora_A.dtype)
        update(self, base_layer=base_layer, lora_A=lora_A, **options)

    return overridden(dora, "update_layer", update_layer)


def check_magnitudes(missing: Iterable[str], where: str) -> None:
    """`add_adapter` may leave those of DoRA without values."""
    for name in (name for name in missing if "lora_magnitude_vector" in name.split(".")):
        raise Error(f"{where} lacks {name}, without which its DoRA adapter cannot be added, even with strict=False")


def blank_twin(model: Any, where: str) -> nn.Module:
    """On which to try an adapter, since adding one cannot be undone."""
    base: Any = base_of(model)
    if not is_pretrained(base):
        raise Error(f"{where} holds a PEFT adapter that the model lacks; add it with peft.get_peft_model first")
    return blank_model(base)


def adapt_like(twin: nn.Module, model: nn.Module, where: str) -> None:
    """Give the twin of a base model the layers of the model's adapters, without values."""
    for name, config in adapters_of(model).items():
        if not config.is_prompt_learning:
            plain = {"init_lora_weights": False, "modules_to_save": None, "trainable_token_indices": None}
            config = copy.deepcopy(config)
            vars(config).update((key, value) for key, value in plain.items() if key in vars(config))
            try:
                with _without_reading_packed_weights():
                    _peft(name).inject_adapter_in_model(config, twin, name, low_cpu_mem_usage=True)
            except Exception as error:
                raise Error(f"the adapter {name!r} does not fit the quantized layers of {where}: {error}") from error


def check_settings(model: nn.Module, config: dict[str, Any], name: str, where: str) -> None:
    for key in (key for key in _SCALING if key in config):
        theirs, own = config[key], getattr(adapters_of(model)[name], key, config[key])
        # PEFT adds patterns of its own, for experts that are now fused.
        if not (theirs.items() <= own.items() if isinstance(theirs, dict) and own else theirs == own):
            raise Error(f"{where} does not fit the model: it has {key}={theirs!r}, and the model {own!r}")


def convert_adapter(model: nn.Module, reader: Reader, name: str) -> Conversion:
    """What PEFT hands to `load_state_dict` is noted, and not loaded."""
    given: dict[str, Tensor] = {}

    def note(prefix: str, state: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        given.update((prefix + key, each) for key, each in state.items())
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        # A quantized weight whose inner tensors are on the meta device cannot be detached.
        stack.enter_context(mock.patch.object(model, "state_dict", partial(model.state_dict, keep_vars=True)))
        for path, module in model.named_modules():
            if not path or path.startswith("prompt_encoder"):
                stack.enter_context(mock.patch.object(module, "load_state_dict", partial(note, path and f"{path}.")))
        try:
            _peft(str(reader.path)).set_peft_model_state_dict(model, lazy_tensors(reader), name)
        except Error:
            raise
        except Exception as error:
            raise Error(f"{reader.path} does not fit the model: {type(error).__name__}: {error}") from error
    own = model.state_dict(keep_vars=True)
    tensors = {key: each for key, each in given.items() if key in own}
    used = set(map(id, tensors.values()))
    return Conversion(tensors, {key: key for key, each in given.items() if id(each) not in used})


def _peft(where: str) -> ModuleType:
    try:
        return importlib.import_module("peft")
    except ImportError:
        raise Error(f"{where} holds an adapter, which needs the package peft") from None
