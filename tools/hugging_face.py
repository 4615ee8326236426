"""A model without weights, and a batch for it, from a Hugging Face config."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import torch

from apir.errors import Error
from apir.formats.documents import read_document

from .loading import Example

MAX_LAYERS = 1024
_MOST = {"(layers?|blocks|depths?)$": MAX_LAYERS, "experts$": 2**14, "labels$": 2**20}
_COUNT = re.compile(r"^n(um)?_|_layers$|^depths?$")
DEFAULT_LENGTH = 2048
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OWN_FUNCTION = "write a function that returns the model and its inputs, and name it as file.py:function"


def example_from_config(source: str, rows: int, length: int | None, dtype: torch.dtype | None) -> Example:
    """`source` is a config file, a folder that has one, or a model's name on the Hub. No model's own code is run."""
    try:
        import transformers
    except ImportError:
        raise Error("a Hugging Face config needs the package transformers; install it") from None
    config = _config(transformers, source)
    text = config.get_text_config()
    if (layers := getattr(text, "num_hidden_layers", 0) or 0) > MAX_LAYERS:
        raise Error(f"{source} has {layers} layers; the limit is {MAX_LAYERS}")
    for each in (each for each in (config, text) if hasattr(each, "use_cache")):
        each.use_cache = False
    dtype = dtype or config.dtype or torch.float32
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    kind = next((each for each in named if inspect.isclass(each) and issubclass(each, torch.nn.Module)), None)
    with torch.device("meta"):
        model = (kind or _usual_class(transformers, config, source))(config).to(dtype).train()
        return model, (), _batch(model, rows, length, dtype)


def _config(transformers: Any, source: str) -> Any:
    path = Path(source).expanduser()
    if not path.exists() and not source.lower().endswith(".json") and _HUB_NAME.fullmatch(source):
        try:
            return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"{source} is no file or folder, and no config of that name can be loaded: {cause}") from None
    document = read_document(path / "config.json" if path.is_dir() else path, typed=True)
    if not isinstance(name := document.get("model_type"), str):
        raise Error(f'{source} is no Hugging Face config: it has no "model_type"')
    if name not in transformers.CONFIG_MAPPING:
        raise Error(f"transformers {transformers.__version__} has no model type {name!r}; {_OWN_FUNCTION}")
    _check_counts(source, document)
    try:
        return transformers.CONFIG_MAPPING[name].from_dict(document)
    except Exception as error:
        raise Error(f"{source}: {' '.join(str(error).split())}") from None


def _check_counts(source: str, document: dict[str, Any]) -> None:
    """transformers makes an object for each of these, even on the meta device."""
    for name, value in document.items():
        if isinstance(value, dict):
            _check_counts(source, value)
        limits = [most for kind, most in _MOST.items() if _COUNT.search(str(name)) and re.search(kind, name)]
        for count in value if isinstance(value, list) else [value]:
            if limits and isinstance(count, int) and count > limits[0]:
                raise Error(f"{source} has {name}={count}; the limit is {limits[0]}")


def _usual_class(transformers: Any, config: Any, source: str) -> Any:
    for task in ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise Error(f'{source} names no "architectures" that transformers has; {_OWN_FUNCTION}')


def _batch(model: Any, rows: int, length: int | None, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    config, name = model.config, type(model).__name__
    labels: tuple[int, ...] = (rows,)
    if model.main_input_name == "input_ids" and "MultipleChoice" not in name:
        length = length or min(getattr(config.get_text_config(), "max_position_embeddings", 0) or 512, DEFAULT_LENGTH)
        batch = {"input_ids": torch.zeros(rows, length, dtype=torch.long)}
        labels = labels if "SequenceClassification" in name else (rows, length)
    elif model.main_input_name == "pixel_values" and "ImageClassification" in name:
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        batch = {"pixel_values": torch.zeros(rows, getattr(config, "num_channels", 3), *sides, dtype=dtype)}
    else:
        raise Error(f"apir-plan cannot make up a batch for {name}; {_OWN_FUNCTION}")
    if "labels" in inspect.signature(model.forward).parameters:
        batch["labels"] = torch.zeros(labels, dtype=torch.long)
    return batch
