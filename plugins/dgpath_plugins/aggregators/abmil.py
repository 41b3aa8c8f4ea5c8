import torch
from torch import Tensor, nn

from dgpath import BagPooling, option


class ABMIL(BagPooling):
    """Gated attention pooling (Ilse et al. 2018) over a slide's frozen or imported features.

    For tasks where only a few of a slide's patches carry its label.
    """

    name = "abmil"

    attention_width: int = option(128, "Hidden width of the attention net", ge=1)
    dropout: float = option(0.1, "Dropout on the patches' embeddings", ge=0, lt=1)

    def build(self, input_width: int, width: int) -> nn.Module:
        return GatedAttention(input_width, width, self.attention_width, self.dropout)

    def attention(self, module: nn.Module, bags: Tensor) -> Tensor:
        assert isinstance(module, GatedAttention)
        return module.weigh(bags)[1]


class GatedAttention(nn.Module):
    def __init__(self, input_width: int, width: int, attention_width: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(input_width, width), nn.ReLU(), nn.Dropout(dropout))
        self.content = nn.Linear(width, attention_width)
        self.gate = nn.Linear(width, attention_width)
        self.score = nn.Linear(attention_width, 1, bias=False)

    def weigh(self, bags: Tensor) -> tuple[Tensor, Tensor]:
        """Bags (N, bag, D) → embeddings (N, bag, width) and weights (N, bag), which are 0 on padding."""
        is_patch = bags.ne(0).any(-1)
        embeddings = self.embed(bags)
        scores = self.score(self.content(embeddings).tanh() * self.gate(embeddings).sigmoid()).squeeze(-1)
        # With -inf, the softmax of a bag that is all padding would be NaN.
        scores = scores.masked_fill(~is_patch, torch.finfo(scores.dtype).min)
        return embeddings, scores.softmax(-1) * is_patch

    def forward(self, bags: Tensor) -> Tensor:
        embeddings, weights = self.weigh(bags)
        return (weights[:, None] @ embeddings).squeeze(1)
