import torch
from torch import Tensor, nn

from dgpath import BagPooling, option


class ABMIL(BagPooling):
    """Gated attention pooling (Ilse et al. 2018, https://arxiv.org/abs/1802.04712) over a slide's features.

    For tasks where only a few of a slide's patches carry its label.
    """

    name = "abmil"

    attention_width: int = option(128, "Hidden width of the attention net", ge=1)
    dropout: float = option(0.1, "Dropout on the patches' embeddings", ge=0, lt=1)

    def build(self, input_width: int, width: int) -> nn.Module:
        return GatedAttention(input_width, width, self.attention_width, self.dropout)

    def attention(self, module: nn.Module, bags: Tensor) -> Tensor:
        return self.attend(module, bags)[1]

    def attend(self, module: nn.Module, bags: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(module, GatedAttention)
        return module.attend(bags)


class GatedAttention(nn.Module):
    def __init__(self, input_width: int, width: int, attention_width: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(input_width, width), nn.ReLU(), nn.Dropout(dropout))
        self.content = nn.Linear(width, attention_width)
        self.gate = nn.Linear(width, attention_width)
        self.score = nn.Linear(attention_width, 1, bias=False)

    def attend(self, bags: Tensor) -> tuple[Tensor, Tensor]:
        """Bags (N, bag, D) → features (N, width) and weights (N, bag), which are 0 on padding."""
        is_patch = bags.ne(0).any(-1)
        # Most rows of uneven bags are padding. A CPU skips them; on a GPU that would wait for the host.
        embeddings = self.embed(bags[is_patch] if bags.is_cpu else bags)
        scores = self.score(self.content(embeddings).tanh() * self.gate(embeddings).sigmoid()).squeeze(-1)
        if bags.is_cpu:
            embeddings, scores = (
                rows.new_zeros(*is_patch.shape, *rows.shape[1:]).index_put((is_patch,), rows)
                for rows in (embeddings, scores)
            )
        # With -inf, the softmax of a bag that is all padding would be NaN.
        scores = scores.masked_fill(~is_patch, torch.finfo(scores.dtype).min)
        weights = scores.softmax(-1) * is_patch
        return (weights[:, None] @ embeddings).squeeze(1), weights

    def forward(self, bags: Tensor) -> Tensor:
        return self.attend(bags)[0]
