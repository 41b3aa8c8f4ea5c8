"""Pathology encoders by name, each with its maker's arguments, colours, resizing and pooling."""

from typing import ClassVar

from dgpath_plugins.backbones.named_encoder import NamedEncoder

_SWIGLU = {"mlp_layer": "timm.layers.SwiGLUPacked", "act_layer": "torch.nn.SiLU"}
_HALF = (0.5, 0.5, 0.5)
_NO_DERIVATIVES = "CC BY-NC-ND 4.0"
_KAIKO = "https://github.com/kaiko-ai/towards_large_pathology_fms/releases/download/0.0.1"
_LUNIT = "https://github.com/lunit-io/benchmark-ssl-pathology/releases/download/pretrained-weights"


class UNI(NamedEncoder):
    """UNI, the Mahmood Lab's ViT-L/16."""

    name = "uni"
    source = "MahmoodLab/UNI"
    architecture = "vit_large_patch16_224"
    makers_arguments: ClassVar = {"init_values": 1e-5}
    token_width = 1024
    licence = _NO_DERIVATIVES


class UNI2(NamedEncoder):
    """UNI2-h, the Mahmood Lab's ViT-H/14 with eight registers."""

    name = "uni2"
    source = "MahmoodLab/UNI2-h"
    architecture = "vit_giant_patch14_224"
    makers_arguments: ClassVar = {
        "embed_dim": 1536,
        "depth": 24,
        "num_heads": 24,
        "mlp_ratio": 5.33334,
        "init_values": 1e-5,
        "reg_tokens": 8,
        "no_embed_class": True,
        **_SWIGLU,
    }
    token_width = 1536
    licence = _NO_DERIVATIVES


class Virchow(NamedEncoder):
    """Virchow, Paige's ViT-H/14."""

    name = "virchow"
    source = "paige-ai/Virchow"
    architecture = "vit_huge_patch14_224"
    makers_arguments: ClassVar = {"mlp_ratio": 5.3375, "init_values": 1e-5, **_SWIGLU}
    interpolation = "bicubic"
    pooling = "cls+mean"
    token_width = 1280
    licence = "Apache-2.0"


class Virchow2(Virchow):
    """Virchow2, Paige's ViT-H/14 with four registers."""

    name = "virchow2"
    source = "paige-ai/Virchow2"
    makers_arguments: ClassVar = {**Virchow.makers_arguments, "reg_tokens": 4}
    licence = _NO_DERIVATIVES


class HOptimus0(NamedEncoder):
    """H-optimus-0, Bioptimus's ViT-g/14 with four registers."""

    name = "h-optimus-0"
    source = "bioptimus/H-optimus-0"
    architecture = "vit_giant_patch14_reg4_dinov2"
    mean, std = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
    token_width = 1536
    licence = "Apache-2.0"


class HOptimus1(HOptimus0):
    """H-optimus-1, Bioptimus's second ViT-g/14."""

    name = "h-optimus-1"
    source = "bioptimus/H-optimus-1"
    licence = _NO_DERIVATIVES


class H0Mini(HOptimus0):
    """H0-mini, a ViT-B/14 distilled from H-optimus-0."""

    name = "h0-mini"
    source = "bioptimus/H0-mini"
    architecture = "vit_base_patch14_reg4_dinov2"
    makers_arguments: ClassVar = {"mlp_ratio": 5.33334, **_SWIGLU}
    interpolation = "bicubic"
    token_width = 768
    licence = _NO_DERIVATIVES
    trained_on_tcga = True


class ProvGigaPath(NamedEncoder):
    """Prov-GigaPath's tile encoder, a ViT-g/16. It sees the central 224 px of 256."""

    name = "prov-gigapath"
    source = "prov-gigapath/prov-gigapath"
    architecture = "vit_giant_patch14_dinov2"
    makers_arguments: ClassVar = {"patch_size": 16}
    fixed_size = 256
    interpolation = "bicubic"
    token_width = 1536
    licence = "Apache-2.0 with conditions"


class Phikon(NamedEncoder):
    """Phikon, Owkin's ViT-B/16."""

    name = "phikon"
    source = "owkin/phikon"
    architecture = "vit_base_patch16_224"
    token_width = 768
    licence = "Owkin non-commercial"
    gated = False
    trained_on_tcga = True


class PhikonV2(Phikon):
    """Phikon-v2, Owkin's ViT-L/16."""

    name = "phikon-v2"
    source = "owkin/phikon-v2"
    architecture = "vit_large_patch16_224"
    makers_arguments: ClassVar = {"init_values": 1.0}
    antialiases_positions = False
    token_width = 1024


class HibouB(NamedEncoder):
    """Hibou-B, HistAI's ViT-B/14 with four registers. No remote code runs."""

    name = "hibou-b"
    source = "histai/hibou-b"
    architecture = "vit_base_patch14_reg4_dinov2"
    makers_arguments: ClassVar = {"mlp_ratio": 5.33334, **_SWIGLU}
    mean, std = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
    interpolation = "bicubic"
    token_width = 768
    licence = "Apache-2.0"


class HibouL(HibouB):
    """Hibou-L, HistAI's ViT-L/14 with four registers. No remote code runs."""

    name = "hibou-l"
    source = "histai/hibou-L"
    architecture = "vit_large_patch14_reg4_dinov2"
    # DINOv2 rounds the hidden width up to a multiple of 8.
    makers_arguments: ClassVar = {"mlp_ratio": 2 * 2736 / 1024, **_SWIGLU}
    token_width = 1024


class Midnight(NamedEncoder):
    """Midnight-12k, Kaiko's ViT-g/14."""

    name = "midnight"
    source = "kaiko-ai/midnight"
    architecture = "vit_giant_patch14_dinov2"
    antialiases_positions = False
    mean = std = _HALF
    pooling = "cls+mean"
    token_width = 1536
    licence = "MIT"
    gated = False
    trained_on_tcga = True


class KaikoS16(NamedEncoder):
    """Kaiko's ViT-S/16."""

    name = "kaiko-s16"
    source = f"{_KAIKO}/vits16.pth"
    architecture = "vit_small_patch16_224"
    mean = std = _HALF
    token_width = 384
    licence = "Kaiko non-commercial"
    gated = False
    trained_on_tcga = True


class KaikoS8(KaikoS16):
    """Kaiko's ViT-S/8."""

    name = "kaiko-s8"
    source = f"{_KAIKO}/vits8.pth"
    architecture = "vit_small_patch8_224"


class KaikoB16(KaikoS16):
    """Kaiko's ViT-B/16."""

    name = "kaiko-b16"
    source = f"{_KAIKO}/vitb16.pth"
    architecture = "vit_base_patch16_224"
    token_width = 768


class KaikoB8(KaikoB16):
    """Kaiko's ViT-B/8."""

    name = "kaiko-b8"
    source = f"{_KAIKO}/vitb8.pth"
    architecture = "vit_base_patch8_224"


class KaikoL14(KaikoS16):
    """Kaiko's ViT-L/14 with four registers."""

    name = "kaiko-l14"
    source = f"{_KAIKO}/vitl14.pth"
    architecture = "vit_large_patch14_reg4_dinov2"
    token_width = 1024


class LunitS16(NamedEncoder):
    """Lunit's DINO ViT-S/16."""

    name = "lunit-s16"
    source = f"{_LUNIT}/dino_vit_small_patch16_ep200.torch"
    architecture = "vit_small_patch16_224"
    mean, std = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
    token_width = 384
    licence = "Lunit non-commercial"
    gated = False
    trained_on_tcga = True


class LunitS8(LunitS16):
    """Lunit's DINO ViT-S/8."""

    name = "lunit-s8"
    source = f"{_LUNIT}/dino_vit_small_patch8_ep200.torch"
    architecture = "vit_small_patch8_224"
