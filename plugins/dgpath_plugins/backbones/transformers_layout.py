"""The weights of a transformers ViT or DINOv2, under the names that timm reads."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

# The names in files on the Hub, and those in the state of a model of transformers 5.
_RENAMES = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"attention\.(attention\.query|q_proj)": "attn.qkv#0",
    r"attention\.(attention\.key|k_proj)": "attn.qkv#1",
    r"attention\.(attention\.value|v_proj)": "attn.qkv#2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale([12])\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"mlp\.gate_proj": "mlp.fc1#0",
    r"mlp\.up_proj": "mlp.fc1#1",
    r"output\.dense|mlp\.weights_out|mlp\.down_proj": "mlp.fc2",
}


def is_from_transformers(state: Mapping[str, Tensor]) -> bool:
    return any(key.endswith("embeddings.position_embeddings") for key in state)


def to_timm_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor of unknown name is kept as it is. Parts marked ``#N`` are joined in order."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, value in state.items():
        for pattern, name in _RENAMES.items():
            key = re.sub(pattern, name, key)
        parts.setdefault(re.sub(r"#\d", "", key), {})[key] = value
    return {key: torch.cat([each[part] for part in sorted(each)]) for key, each in parts.items()}
