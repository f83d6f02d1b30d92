"""What the general rules get wrong for a few types of model: settings, and further inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_SWIN = {"embed_dim": 12, "patch_size": 2, "window_size": 2}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 4, "compress_ratio": 2}

SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "bros": {"hidden_size": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [2, 1, 1]}}
    },
    "cvt": {"depth": [1, 2, 3], "num_heads": [1, 2, 2]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "donut-swin": _SWIN,
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hiera": {"num_query_pool": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "layoutlmv3": {"hidden_size": 24, "coordinate_size": 4, "shape_size": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 24},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilevitv2": {"width_multiplier": 0.125, "base_attn_unit_dims": [128, 128, 128]},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    "reformer": {"axial_pos_embds_dim": [8, 8], "axial_pos_shape": [8, 8], "hash_seed": 0},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "textnet": {"stem_out_channels": 8},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
}

# Each takes the number of examples and of tokens.
INPUTS: dict[str, Callable[[int, int], dict[str, Tensor]]] = {
    "bros": lambda examples, length: {"bbox": torch.rand(examples, length, 4)},
    # Without these, which its collator would add, FSMT decodes its own source.
    "fsmt": lambda examples, length: {"decoder_input_ids": torch.randint(4, 9, (examples, length))},
    "git": lambda examples, _: {"pixel_values": torch.randn(examples, 3, 32, 32)},
    "mobilevitv2": lambda examples, _: {"pixel_values": torch.randn(examples, 3, 64, 64)},
    "siglip2": lambda examples, _: {
        "pixel_values": torch.randn(examples, 4, 768),
        "pixel_attention_mask": torch.ones(examples, 4, dtype=torch.long),
        "spatial_shapes": torch.full((examples, 2), 2),
    },
}
