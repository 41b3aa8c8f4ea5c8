from itertools import groupby
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgpath import Bag, BagModule, BagPooling, InputError, Pooled, option
from dgpath_plugins.aggregators._attention import QuickDropout, softmax_over_tiles

_INVERSE_STEPS = 6


class TransMIL(BagPooling):
    """A transformer in which a slide's tiles attend to each other (Shao et al. 2021,
    https://arxiv.org/abs/2106.00908).

    The first tiles are repeated until the slide's n tiles fill a square, and a class token leads them:

        H = [token; ReLU(Wx)]                  (1 + side², width)
        H += attention(norm(H))
        H[1:] += conv₇ + conv₅ + conv₃ of H[1:], as an image of side × side
        slide = norm(H[0] + attention(norm(H))[0])    (width,)

    The first attention is Nyström's, whose cost grows with n and not with n². Of the second, only the class
    token's row is used, and that is computed exactly. The convolutions make the tiles' order matter, so
    tiles are put row by row where the files have coordinates. The paper's width is ``train.width=512``.
    """

    name = "transmil"
    uses_coordinates = True

    heads: int = option(8, "Attention heads. They must divide train.width", ge=1)
    landmarks: int = option(64, "Groups of tiles through which Nyström's attention passes", ge=1)
    dropout: float = option(0.1, "Dropout after each attention layer", ge=0, lt=1)

    def build(self, input_width: int, width: int) -> nn.Module:
        if width % self.heads:
            raise InputError(f"transmil.heads, {self.heads}, must divide train.width, {width}. Change one.")
        return TileTransformer(self, input_width, width)


class TileTransformer(BagModule):
    def __init__(self, options: TransMIL, input_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.embed = nn.Sequential(nn.Linear(input_width, width), nn.ReLU())
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.first, self.second = SelfAttention(options, width), SelfAttention(options, width)
        self.positions = nn.ModuleList(nn.Conv2d(width, width, side, groups=width) for side in (7, 5, 3))
        self.norm = nn.LayerNorm(width)

    def forward(self, bag: Bag) -> Pooled:
        """Slides differ in size, so their tokens pass the linear layers as one list, without padding."""
        counts = bag.mask.sum(1).clamp(min=1)
        sides = counts.double().sqrt().ceil().long()
        steps = torch.arange(int(sides.max()), device=sides.device)
        is_inside = steps < sides[:, None]
        in_square = (is_inside[:, :, None] & is_inside[:, None]).flatten(1)
        places = (steps[:, None] * sides[:, None, None] + steps).flatten(1)
        tiles = _row_by_row(bag).gather(1, places % counts[:, None])
        slides = torch.arange(len(tiles), device=tiles.device)[:, None].expand_as(tiles)
        embeddings = self.embed(bag.features[slides[in_square], tiles[in_square]])

        lengths = sides.square().tolist()
        tokens = torch.cat([each for own in embeddings.split(lengths) for each in (self.token[0], own)])
        tokens = tokens + self.first(tokens, [1 + length for length in lengths])
        is_token = F.pad(in_square, (1, 0), value=True)
        tokens = tokens.new_zeros(*is_token.shape, self.width).index_put((is_token,), tokens)
        tokens = torch.cat([tokens[:, :1], self._with_positions(tokens[:, 1:], len(steps))], 1)
        update, weights = self.second.of_class_token(tokens, is_token)

        attention = weights.new_zeros(bag.mask.shape).scatter_add(1, tiles, weights[:, 1:].detach())
        return Pooled(self.norm(tokens[:, 0] + update), attention / attention.sum(1, keepdim=True))

    def _with_positions(self, tokens: Tensor, side: int) -> Tensor:
        """(N, side², width). A smaller square is framed by zeros, as the convolution's padding would be."""
        image = tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        # The sum of three convolutions is one convolution with the sum of their kernels.
        wide, middle, narrow = cast("list[Any]", self.positions)
        kernel = wide.weight + F.pad(middle.weight, [1] * 4) + F.pad(narrow.weight, [2] * 4)
        bias = wide.bias + middle.bias + narrow.bias
        return tokens + F.conv2d(image, kernel, bias, padding=3, groups=self.width).flatten(2).mT


class SelfAttention(nn.Module):
    def __init__(self, options: TransMIL, width: int) -> None:
        super().__init__()
        self._heads, self._landmarks = options.heads, options.landmarks
        self.norm = nn.LayerNorm(width)
        self.queries, self.keys, self.values = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.merge = nn.Sequential(nn.Linear(width, width), QuickDropout(options.dropout))

    def forward(self, tokens: Tensor, lengths: list[int]) -> Tensor:
        """(tokens, width) to the same. They come slide after slide, and ``lengths`` counts each slide's."""
        tokens = self.norm(tokens)
        # Neighbours of one length go through together. Large slides are all cut to one length in training.
        shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
        sizes = [slides * length for slides, length in shapes]
        parts = (each(tokens).split(sizes) for each in (self.queries, self.keys, self.values))
        return self.merge(torch.cat([self._mix(*run) for run in zip(shapes, *parts, strict=True)]))

    def of_class_token(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """From (N, tokens, width): the first token's output (N, width), and its heads' mean weights."""
        tokens = self.norm(tokens)
        query = self.queries(tokens[:, 0]).unflatten(-1, (self._heads, -1))
        to_keys, to_values = (
            each.weight.unflatten(0, (self._heads, -1)) for each in (self.keys, self.values)
        )
        # With one query, both layers can act on one vector a head, and not on every token.
        scores = tokens @ torch.einsum("nhs,hsw->nwh", query * query.shape[-1] ** -0.5, to_keys)
        weights = softmax_over_tiles(scores, mask)
        mixed = torch.einsum("nhw,hsw->nhs", weights.mT @ tokens, to_values)
        return self.merge(mixed.flatten(1)), weights.mean(-1)

    def _mix(self, shape: tuple[int, int], *parts: Tensor) -> Tensor:
        """For few tokens, exact attention is cheaper than Nyström's."""
        queries, keys, values = (each.view(*shape, self._heads, -1).transpose(1, 2) for each in parts)
        if keys.shape[2] <= 2 * self._landmarks:
            mixed = F.scaled_dot_product_attention(queries, keys, values)
        else:
            mixed = nystrom_attention(queries, keys, values, self._landmarks)
        return mixed.transpose(1, 2).reshape(parts[0].shape)


def nystrom_attention(queries: Tensor, keys: Tensor, values: Tensor, landmarks: int) -> Tensor:
    """softmax(QK̃ᵀ) softmax(Q̃K̃ᵀ)⁺ softmax(Q̃Kᵀ) V, each (N, heads, tokens, size) (Xiong et al. 2021).

    The landmarks Q̃ and K̃ are the means of runs of tokens. The pseudo-inverse is found by iteration.
    """
    runs = F.one_hot(torch.arange(keys.shape[2], device=keys.device) * landmarks // keys.shape[2]).T
    means = (runs / runs.sum(1, keepdim=True)).to(keys.dtype)
    query_landmarks, key_landmarks = means @ queries, means @ keys
    core = _weights(query_landmarks, key_landmarks).float()
    with torch.autocast(keys.device.type, enabled=False):  # The iteration needs more digits than bfloat16's.
        identity = torch.eye(landmarks, device=keys.device)
        inverse = core.mT / core.sum(-2).amax(-1)[..., None, None]
        for _ in range(_INVERSE_STEPS):
            product = core @ inverse
            inverse = (
                inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
            )
    summaries = inverse.to(values.dtype) @ (_weights(query_landmarks, keys) @ values)
    return _weights(queries, key_landmarks) @ summaries


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1)


def _row_by_row(bag: Bag) -> Tensor:
    """(N, tiles): the positions of each slide's tiles from its top left, and then those of its padding."""
    order = torch.arange(bag.mask.shape[1], device=bag.mask.device).expand_as(bag.mask)
    keys = [] if bag.coordinates is None else bag.coordinates.unbind(-1)
    for key in (*keys, (~bag.mask).int()):  # The last key decides first.
        order = order.gather(1, key.gather(1, order).argsort(dim=1, stable=True))
    return order
