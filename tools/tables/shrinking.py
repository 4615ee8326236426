"""Any model of `transformers`, shrunk until it trains in a moment, with batches for it.

Sizes are recognized by their names. Layers are dropped, but one of each kind stays. All else keeps its default,
unless no model can be built from that.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Container, Iterator
from inspect import signature
from typing import Any, NamedTuple

import torch
import transformers as hf

Batch = dict[str, Any]
VOCABULARY, PLAIN_TOKENS = 256, range(10, 200)
ROWS, LENGTH, PATCH, IMAGE = 4, 12, 4, 16
MOST_PARAMETERS, MOST_LAYERS = 30_000_000, 4
PICTURE_TOKENS = (16, 4, 1, 17, 2, 8, 64, 32, 3, 5, 6, 9, 18, 20, 24, 36, 48)
"""How many tokens a picture may become."""


class Scale(NamedTuple):
    """Some models work only with the size of head that they were published with."""

    heads: int
    head_size: int
    layers_of_a_kind: int = 1
    """Layers that share their weights need two."""

    def size_for(self, name: str, old: int) -> int:
        width = self.heads * self.head_size
        sizes = {
            r"vocab_size$|vocab_size_per": VOCABULARY,
            r"vocab_offset$|token_offset$": VOCABULARY - 64,
            r"vocab|codebook_size|num_embeddings|num_centroids": 64,
            r"^(mamba_n(um)?_heads|n_mamba_heads)$": 2 * self.heads,
            r"(key_value|kv|^index_num)_heads$|num_query_groups": min(old, 2),
            r"^qk_head_dim$": 2 * self.head_size,
            r"head_?dim$|head_size$|^(mamba_)?d_head$|dim_head$|d_kv$|kv_channels$|rotary_dim$": self.head_size,
            r"heads?$": self.heads,
            r"_layer_(period|offset)$": min(old, 2 - name.endswith("offset")),
            r"experts_per_tok|moe_k$|moe_topk$|^top_k": min(old, 2),
            r"^(expand|n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|moe_layer_start_index)$": 1,
            r"(?<!shared_)experts$|expert_num$": 4,
            r"^mamba_d_ssm$|^(attention_hidden_size|d_inner)$": 2 * width,
            r"hidden_size|hidden_dim|intermediate_size|ffn_dim|embed_dim|embedding_(size|dim)|_width$|"
            r"(proj|projection|output|input|_in|_out|mlp|emb|expert)_dim$|^(d_model|d_ff|dff|dim_ff|n_embd)$": width,
            r"^adapter_input_size$": width,
            r"_rank$|lowrank$|state_size$|d_state$": min(old, 16),
            r"^patch_size$": PATCH,
            r"^(image_size|resolution)$": IMAGE,
            r"^(mm_tokens_per_image|num_query_tokens|sliding_window(_size)?|mamba_chunk_size|chunk_size)$": 4,
            r"^(num_patches|num_position_embeddings)$": 16,
            r"^max_.*position_embeddings$|^n_positions$": min(old, 256),
            r"^num_kv_shared_layers$": 0,
        }
        return next((size for pattern, size in sizes.items() if re.search(pattern, name)), old)


SCALES = Scale(4, 16), Scale(2, 128), Scale(2, 64), Scale(2, 256), Scale(4, 16, 2)
_DEPTH = re.compile(r"(^|_)(hidden_layers|(en|de)coder_layers|num_layers|n_layers?|depth|num_blocks)$|^layers$")
_TOKEN = re.compile(r"(token|_start|_end|newline|patch|res)_(id|index|ids)$")
_LAYER_NUMBERS = re.compile(r"(layers?|indexes|indices|idxs|layer_ids?)$")


def _shrunk(settings: dict[str, Any], scale: Scale, tokens: dict[int, int]) -> dict[str, Any]:
    """`tokens` has the new ids of special tokens."""
    depths = [size for name, size in settings.items() if _DEPTH.search(name) and type(size) is int]
    depth = settings.get("num_hidden_layers") or max(depths, default=0)
    by_layer = {name: each for name, each in settings.items() if isinstance(each, list) and len(each) == depth > 2}
    kinds = [str([each[index] for each in by_layer.values() if type(each[0]) is str]) for index in range(depth)]
    kept = [index for index, kind in enumerate(kinds) if kinds[:index].count(kind) < scale.layers_of_a_kind]
    kept = kept[: MOST_LAYERS * scale.layers_of_a_kind]
    kept = kept if len(kept) > 1 else list(range(min(depth, len(settings.get("block_types", "ab")))))
    parts = {name: size for name, size in settings.items() if re.fullmatch(r"n_\w+_layers", name) and size}

    def changed(name: str, value: Any) -> Any:
        if name == "per_layer_config" and value:
            return {kept.index(int(at)): _shrunk(own, scale, tokens) for at, own in value.items() if int(at) in kept}
        if name == "image_grid_pinpoints":
            return [[IMAGE, IMAGE]]
        if isinstance(value, dict):
            return _shrunk(value, scale, tokens) if all(isinstance(key, str) for key in value) else value
        if isinstance(value, list) and name in by_layer and value != list(range(depth)):
            return [changed(name, value[index]) if value[index] not in (0, 1) else value[index] for index in kept]
        if isinstance(value, list):
            items = [changed(name, each) for each in value]
            return list(dict.fromkeys(items)) if _LAYER_NUMBERS.search(name) and items != value else items
        if type(value) is not int or value <= 0:
            return max(value, -2) if type(value) is int and _LAYER_NUMBERS.search(name) else value
        if _TOKEN.search(name):
            return value if value < PLAIN_TOKENS.start else tokens.setdefault(value, PLAIN_TOKENS.stop + len(tokens))
        if name in parts and len(parts) > 1 and sum(parts.values()) == depth:
            return len(kept) // len(parts)
        if name == "head_dim" and value > settings.get("qk_nope_head_dim", value):
            return 2 * scale.head_size
        if _DEPTH.search(name):
            return min(value, len(kept) if value == depth else 2)
        if _LAYER_NUMBERS.search(name) and not name.startswith(("n_", "num_")):
            return min(value, max(len(kept) - 1, 1))
        if name == "num_key_value_heads" and value == settings.get("num_attention_heads"):
            return scale.heads
        return scale.size_for(name, value)

    shrunk = {name: changed(name, value) for name, value in settings.items()}
    unset: dict[str, Any] = {"pad_token_id": 0, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
    unset |= {"head_dim": scale.head_size, "num_key_value_heads": 2, "attn_layer_indices": [1]}
    unset |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": scale.head_size}
    unset |= {"indexer_budget": 4, "indexer_compress_ratio": 2, "default_language": shrunk.get("languages", [None])[0]}
    shrunk |= {name: value for name, value in unset.items() if shrunk.get(name, 0) is None}
    if "conv_L_cache" in shrunk and not shrunk.get("layer_types"):
        shrunk |= {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
    if "kv_n_heads" in shrunk:
        shrunk |= {"clip_qkv": 8.0, "rope_theta": 1e4}
    if shrunk.get("rope_parameters") == {}:
        rope = {"rope_type": "default", "rope_theta": 1e4}
        shrunk["rope_parameters"] = {kind: dict(rope) for kind in shrunk.get("layer_types") or ()}
    if shrunk.get("is_encoder_decoder") and shrunk.get("decoder_start_token_id") is None:
        shrunk["decoder_start_token_id"] = 1
    return shrunk


def tiny_model(name: str, head: Any, scale: Scale) -> Any:
    """`head` is one of the `AutoModel` classes."""
    default = hf.AutoConfig.for_model(name)
    settings = _shrunk(default.to_dict(), scale, {})
    if head is hf.AutoModelForCausalLM and "is_decoder" in settings:
        settings["is_decoder"] = True
    config = type(default).from_dict(settings)
    build = head.from_config
    if head is hf.AutoModelForCausalLM and "decoder" in config.sub_configs:
        # The class is that of the decoder alone.
        decoder: Any = hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        build, config = decoder._from_config, config.decoder
    with torch.device("meta"):
        if (count := build(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    return build(config, dtype=torch.float32).train()


def shrink(name: str, head: Any) -> tuple[Any, Batch] | None:
    """The first model and batch that train uncompiled. Image-text models get pictures first, and others last."""
    forms = [_illustrated, _plain] if head is hf.AutoModelForImageTextToText else [_plain, _illustrated]
    for form, scale in itertools.product(forms, SCALES):
        torch.manual_seed(0)
        with contextlib.suppress(Exception):
            model = tiny_model(name, head, scale)
            for batch in form(model):
                with contextlib.suppress(Exception):
                    (loss := model(**batch).loss).backward()
                    if loss.isfinite():
                        return tiny_model(name, head, scale), batch
    return None


def text(length: int = LENGTH) -> Batch:
    ids, mask = torch.randint(PLAIN_TOKENS.start, 60, (ROWS, length)), torch.ones(ROWS, length, dtype=torch.int64)
    mask[1, -3:] = mask[2, -1:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _plain(model: Any) -> Iterator[Batch]:
    """A model without attention layers may be unable to make its cache."""
    yield from (text(), text() | {"use_cache": False})
    if codebooks := getattr(model.config, "num_codebooks", None):
        yield {"labels": torch.stack([text()["labels"] for _ in range(codebooks)], -1)}


def _illustrated(model: Any) -> Iterator[Batch]:
    """Candidates, with a picture in each row, in the forms that image processors give."""
    names, config = signature(model.forward).parameters, model.config
    token = getattr(config, "image_token_id", None)
    for pictures, count in itertools.product(_pictures(names), PICTURE_TOKENS if token is not None else [0]):
        batch = text(count + LENGTH)
        if token is not None:
            for row, ids in enumerate(batch["input_ids"]):
                ids[1 + row : 1 + row + count] = token
            is_picture = batch["input_ids"] == token
            batch["labels"].masked_fill_(is_picture, -100)
            batch |= {name: is_picture.long() for name in ("token_type_ids", "mm_token_type_ids") if name in names}
        yield batch | pictures


def _pictures(names: Container[str]) -> Iterator[Batch]:
    side, pixels = IMAGE // PATCH, torch.randn(ROWS, 3, IMAGE, IMAGE)
    extras = {
        "image_grid_thw": torch.tensor([[1, side, side]] * ROWS),
        "image_merge_sizes": torch.full([ROWS], 2),
        "spatial_shapes": torch.tensor([[side, side]] * ROWS),
        "qformer_input_ids": text()["input_ids"],
        "high_res_pixel_values": pixels,
    }
    extras = {name: value for name, value in extras.items() if name in names}
    if "image_grid_thw" in names:
        for shape in ((6 * PATCH**2,), (3 * PATCH**2,), (3, PATCH, PATCH)):
            yield {"pixel_values": torch.randn(ROWS * side**2, *shape)} | extras
    elif "spatial_shapes" in names:
        patches = torch.randn(ROWS, side**2, 3 * PATCH**2)
        yield {"pixel_values": patches, "pixel_attention_mask": torch.ones(ROWS, side**2, dtype=torch.int64)} | extras
    elif "pixel_values" in names:
        sizes = [{"image_sizes": torch.tensor([[IMAGE, IMAGE]] * ROWS)}] * ("image_sizes" in names)
        for more, values in itertools.product(
            [{}, *sizes], (pixels, pixels[:, None], torch.stack([pixels, -pixels], 1))
        ):
            yield {"pixel_values": values} | extras | more
