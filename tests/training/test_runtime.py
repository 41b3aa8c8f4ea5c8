import pytest
import torch

from dgpath.training.runtime import fastest_precision


@pytest.mark.parametrize(
    ("avx512_bf16", "avx512_fp16", "amx", "expected"),
    [
        pytest.param(False, False, False, "fp32", id="avx2"),
        pytest.param(True, False, False, "bf16", id="zen4"),
        pytest.param(True, True, True, "bf16", id="sapphire-rapids"),
        pytest.param(True, True, False, "fp32", id="sapphire-rapids-with-amx-hidden"),
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_faster(monkeypatch, avx512_bf16, avx512_fp16, amx, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: avx512_fp16)
    assert fastest_precision("cpu") == expected
