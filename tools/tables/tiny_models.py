"""Tiny versions of architectures from `transformers`, with batches to train them on.

Only sizes are changed. Dropout, the attention kernel and all other settings are each configuration's defaults.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf

Batch = dict[str, torch.Tensor]
MIXTURE = "mixture of experts"
BATCH_SIZE, LENGTH, VOCABULARY, IMAGE = 8, 8, 64, 32


def _ids(length: int = LENGTH) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (BATCH_SIZE, length))


def _text() -> Batch:
    ids, mask = _ids(), torch.ones(BATCH_SIZE, LENGTH, dtype=torch.int64)
    mask[1, -3:] = mask[6, -1:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _translation() -> Batch:
    return _text() | {"labels": _ids(6)}


def _images() -> Batch:
    return {"pixel_values": torch.randn(BATCH_SIZE, 3, IMAGE, IMAGE), "labels": torch.randint(2, (BATCH_SIZE,))}


def _speech() -> Batch:
    return {"input_features": torch.randn(BATCH_SIZE, 8, 24), "labels": _ids(6)}


def _sounds(*shape: int) -> Callable[[], Batch]:
    return lambda: {"input_values": torch.randn(BATCH_SIZE, *shape), "labels": torch.randint(2, (BATCH_SIZE,))}


class Architecture(NamedTuple):
    family: str
    head: Any
    batch: Callable[[], Batch]
    settings: dict[str, Any]


_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _BLOCKS | _TOKENS | {"max_position_embeddings": 32}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_GPT = _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
_EXPERTS = _GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True}
_T5 = _TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 0}
_HALF = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
_BART = _TOKENS | {"d_model": 32, "decoder_start_token_id": 2}
_BART |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _HALF.items()}
_PATCHES = _BLOCKS | {"image_size": IMAGE, "patch_size": 8}
_WAVES = _BLOCKS | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "classifier_proj_size": 16}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_length": 2}

ARCHITECTURES: dict[str, Architecture] = {}


def _add(family: str, head: Any, batch: Callable[[], Batch], **settings: dict[str, Any]) -> None:
    ARCHITECTURES.update({name: Architecture(family, head, batch, each) for name, each in settings.items()})


_add(
    "decoder", hf.AutoModelForCausalLM, _text,
    gpt2=_GPT, gptj=_GPT | {"rotary_dim": 4}, gpt_bigcode=_GPT, codegen=_GPT | {"rotary_dim": 4},
    gpt_neo=_TEXT | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
    gpt_neox=_TEXT, opt=_TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    bloom=_TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, falcon=_TEXT,
    mpt=_TOKENS | {"d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": 32},
    llama=_GROUPED, mistral=_GROUPED | {"sliding_window": 4}, qwen2=_GROUPED, qwen3=_GROUPED, gemma=_GROUPED,
    gemma2=_GROUPED, gemma3_text=_GROUPED, phi=_GROUPED, phi3=_GROUPED, olmo=_GROUPED, olmo2=_GROUPED,
    stablelm=_GROUPED, starcoder2=_GROUPED, cohere=_GROUPED, granite=_GROUPED, glm4=_GROUPED, smollm3=_GROUPED,
)  # fmt: skip
_add(
    MIXTURE, hf.AutoModelForCausalLM, _text,
    mixtral=_EXPERTS | {"num_local_experts": 4},
    qwen2_moe=_EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    qwen3_moe=_EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    olmoe=_EXPERTS | {"num_experts": 4}, gpt_oss=_EXPERTS | {"num_local_experts": 4},
    deepseek_v3=_TEXT | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2}
    | {"topk_group": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 0, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
)  # fmt: skip
_add(
    "encoder", hf.AutoModelForMaskedLM, _text,
    bert=_TEXT, roberta=_TEXT, electra=_TEXT | {"embedding_size": 16}, albert=_TEXT | {"embedding_size": 16},
    distilbert=_TOKENS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}, mpnet=_TEXT, roformer=_TEXT,
    modernbert=_TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    **{"deberta-v2": _TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}},
)  # fmt: skip
_add(
    "encoder-decoder", hf.AutoModelForSeq2SeqLM, _translation,
    t5=_T5, mt5=_T5, umt5=_T5, bart=_BART, marian=_BART | {"decoder_vocab_size": VOCABULARY}, pegasus=_BART,
)  # fmt: skip
_add(
    "vision", hf.AutoModelForImageClassification, _images,
    vit=_PATCHES, deit=_PATCHES | {"architectures": ["DeiTForImageClassification"]}, beit=_PATCHES, dinov2=_PATCHES,
    swin={"image_size": IMAGE, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
    convnext={"num_stages": 2, "hidden_sizes": [16, 32], "depths": [2, 2]},
    resnet={"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]},
    regnet={"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2], "groups_width": 8},
)  # fmt: skip
_add(
    "audio", hf.AutoModelForSpeechSeq2Seq, _speech,
    whisper=_BART | {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16},
)  # fmt: skip
_add("audio", hf.AutoModelForAudioClassification, _sounds(128), wav2vec2=_WAVES)
_add(
    "audio", hf.AutoModelForAudioClassification, _sounds(36, 26),
    **{"audio-spectrogram-transformer": _BLOCKS | {"max_length": 36, "num_mel_bins": 26}},
)  # fmt: skip


def build(name: str) -> torch.nn.Module:
    architecture = ARCHITECTURES[name]
    return architecture.head.from_config(hf.AutoConfig.for_model(name, **architecture.settings)).train()
