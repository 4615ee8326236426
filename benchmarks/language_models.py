"""The models of the step-time benchmark, in one form that each of PyTorch's tools can take apart."""

from collections.abc import Callable
from typing import Any

import llama
import torch
from torch import Tensor, nn

NAMES = ("llama", "distilgpt2")
_DISTILGPT2: dict[str, Any] = {"n_layer": 6, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


class LanguageModel(nn.Module):
    def __init__(self, embed: nn.Module, layers: nn.ModuleList, norm: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.embed, self.layers, self.norm, self.head = embed, layers, norm, head
        self.loss: Callable[[Tensor, Tensor], Tensor] = llama.token_loss

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.loss(self.head(self.norm(x)), labels)

    @property
    def is_tied(self) -> bool:
        return any(weight is self.head.weight for weight in self.embed.parameters())

    def compile_by_parts(self) -> None:
        """`torch.compile` on each layer, the last norm and the loss. Only lone kernels are left outside."""
        for part in (*self.layers, self.norm):
            part.forward = torch.compile(part.forward, dynamic=False)
        self.loss = torch.compile(self.loss, dynamic=False)


class WordsAndPositions(nn.Module):
    def __init__(self, words: nn.Embedding, positions: nn.Embedding) -> None:
        super().__init__()
        self.words, self.positions = words, positions

    def forward(self, ids: Tensor) -> Tensor:
        return self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))


def make_tiny() -> None:
    """Shrink both models, to try the benchmark itself."""
    vars(llama).update(WIDTH=32, HEADS=2, HEAD_SIZE=16, HIDDEN=48, VOCABULARY=64, LENGTH=8)
    _DISTILGPT2.update(n_layer=3, n_embd=32, n_head=2, vocab_size=65, bos_token_id=0, eos_token_id=0)


def for_training(name: str, device: torch.device) -> LanguageModel:
    """The same weights at every call, on every rank. distilgpt2 is made of Hugging Face's own layers."""
    if name == "llama":
        model = llama.make_model(device)
        return LanguageModel(model.embed, model.layers, model.norm, model.head)
    whole = from_hugging_face(name, device).train()
    body = whole.transformer
    return LanguageModel(WordsAndPositions(body.wte, body.wpe), body.h, body.ln_f, whole.lm_head)


def from_hugging_face(name: str, device: torch.device) -> Any:
    """With random weights and no dropout."""
    import transformers

    config: Any = transformers.GPT2Config(**_DISTILGPT2)
    if name == "llama":
        sizes: dict[str, Any] = {"vocab_size": llama.VOCABULARY, "hidden_size": llama.WIDTH}
        sizes |= {"intermediate_size": llama.HIDDEN, "num_hidden_layers": llama.LAYERS}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=llama.HEADS)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def matrix_weights(part: nn.Module) -> int:
    """The number of weights that take part in matrix products."""
    owners = (module for module in part.modules() if not isinstance(module, nn.Embedding))
    return sum(weight.numel() for module in owners for weight in module.parameters(recurse=False) if weight.ndim == 2)
