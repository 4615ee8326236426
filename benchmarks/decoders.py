"""One step of decoding with a Hugging Face model and its cache, on two tensor-parallel ranks."""

from typing import Any

import megatron
import torch
from torch import Tensor
from trainers import RANKS, Step

import apir


def decoding_loop(model: Any) -> Step:
    """The first step reads a prompt. Later tokens are given too, so that all sides read the same text."""
    cache = None

    @torch.no_grad()
    def step(ids: Tensor, _: Tensor) -> list[Tensor]:
        nonlocal cache
        output = model(input_ids=ids[:1] if cache is None else ids[:1, :1], cache=cache, use_cache=True)
        cache = output.cache
        return [apir.full(output.logits)[0, -1].max()]

    return step


def with_apir(model: Any) -> Step:
    return decoding_loop(apir.compile(model, apir.Mesh(tp=RANKS)))


def with_dtensor(model: Any, split_embedding: bool) -> Step:
    words, head = model.get_input_embeddings(), model.get_output_embeddings()
    megatron.parallelize(model, words, head, split_embedding, split_logits=False)
    return decoding_loop(model)
