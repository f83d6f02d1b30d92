"""Shrinks any configuration of transformers, going by the names of its settings."""

import re
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from sweep.overrides import SETTINGS

VOCABULARY, WIDTH, IMAGE = 20, 16, 32
PAD, BEGIN, END = 0, 1, 2
WORDS = range(4, 16)
"""The ordinary tokens. Those above them stand for images, sounds and the like."""

_DEPTH = r"(?!.*(shared|dense|nextn|mtp))(.*_)?(n_layer|layers|depth|num_blocks)"
# The first pattern that matches the whole of a name gives the most that its value may be.
_LIMITS = {
    r"(?!type_|ngram_).*vocab_size(_per_layer_input)?": VOCABULARY,
    r".*_token_(id|index)": VOCABULARY - 1,
    r".*(max_position_embeddings|n_positions|n_ctx|max_seq_len|_positions)": 64,
    r"(image|crop)_size": IMAGE,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r".*(heads|n_head|num_query_groups)": 2,
    r"qk_head_dim": 16,
    r".*(head_dim|head_size|headdim|d_head|dim_head|d_kv|kv_channels)": 8,
    r".*(_rank|lowrank|d_state|state_size|rotary_dim|chunk_size|sinkhorn_iters)": 4,
    r"(attention|sliding)_window|local_radius|global_block_size": 4,
    r".*(experts_per_tok(en)?|top_?k|moe_k)": 2,
    r".*(_experts|expert_num)": 4,
    r"n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
    r".*(layer_period|attention_interval)": 2,
    r".*layer_offset": 1,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|d_inner|mlp_dim|d_ssm)": 32,
    r".*(hidden_size.*|hidden_dim|d_model|n_embd|emb(ed|edding)?_(dim|size)|lru_width)": WIDTH,
    r"dim_model_base": WIDTH,
    r".*(multiple_of|ngram_vocab_size_base|group_vocab|divisible_by)": 8,
}
# Some types have no default for these, though they need one.
_IF_UNSET = {"vocab_size": VOCABULARY, "head_dim": 8, "num_key_value_heads": 2}
_IF_UNSET |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_LARGE = r".*(dim|_size|_channels|d_latents)"
_STAGES = r"depths?|.*(_repeats|_num_blocks|_of_layers|block_sizes|n_attn_blocks)"
_STAGE_WIDTHS = r"(neck_)?hidden_sizes|conv_dim|embed_dims?|(stage_\w+|stem)_channels"


def shrink(default: PreTrainedConfig, depth: int | None, **given: Any) -> PreTrainedConfig:
    """Return a tiny configuration like `default`, with `depth` layers or else as many as it has."""
    return type(default)(**_settings(default, depth) | given)


def _settings(default: PreTrainedConfig, depth: int | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    staged = hasattr(default, "depths")
    layers = getattr(default, "num_hidden_layers", None) if depth and not staged else None
    for field in fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = _settings(value, depth) | {"model_type": value.model_type}
        elif type(value) is int and (field.default is not None or name == "num_key_value_heads"):
            # What has no default is left for the configuration to derive.
            settings[name] = _smaller(name, value, depth)
        elif isinstance(value, list | tuple) and value:
            if name == "image_size":
                settings[name] = IMAGE, IMAGE
            elif re.fullmatch(_STAGES, name):
                settings[name] = [min(each, 2) for each in value]
            elif re.fullmatch(_STAGE_WIDTHS, name):
                settings[name] = [max(each // 8, min(each, 4)) for each in value]
            elif len(value) == layers and (field.default or name.endswith(("types", "type"))):
                # Every kind of layer is kept, so far as there is room.
                kinds = [each for place, each in enumerate(value) if each not in value[:place]]
                settings[name] = [_smaller(name, each, depth) for each in (kinds * depth)[:depth]]
        elif value is None and name in _IF_UNSET:
            settings[name] = _IF_UNSET[name]
    settings["pad_token_id"] = PAD
    tokens = {"bos_token_id": BEGIN, "eos_token_id": END, "decoder_start_token_id": BEGIN}
    for name, token in tokens.items():
        if hasattr(default, name) or getattr(default, "is_encoder_decoder", False):
            settings[name] = token
    return settings | SETTINGS.get(default.model_type, {})


def _smaller(name: str, value: Any, depth: int | None) -> Any:
    if type(value) is not int:
        return value
    if re.fullmatch(_DEPTH, name):
        return min(value, depth or value)
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(value, limit)
    return WIDTH if value >= 96 and re.fullmatch(_LARGE, name) else value
