"""RMDL's three families of networks."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from dgpath import Network

_CNN_WIDTH = 256


def mlp(shape: Sequence[int], units: Sequence[int], dropout: float, num_classes: int) -> Network:
    layers = nn.Sequential(nn.Flatten())
    for inputs, outputs in pairwise([math.prod(shape), *units]):
        layers.extend([_for_relu(nn.Linear(inputs, outputs)), nn.ReLU(), nn.Dropout(dropout)])
    return Network(layers, units[-1], num_classes)


def cnn(side: int, filters: Sequence[int], dropout: float, num_classes: int) -> Network:
    """Each block halves the image, so blocks beyond those that leave one pixel are dropped."""
    channels = [3, *filters[: side.bit_length() - 1]]
    layers = nn.Sequential()
    for inputs, outputs in pairwise(channels):
        convolution = _for_relu(nn.Conv2d(inputs, outputs, 3, padding=1))
        layers.extend([convolution, nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(dropout)])
        side //= 2
    dense = _for_relu(nn.Linear(channels[-1] * side**2, _CNN_WIDTH))
    layers.extend([nn.Flatten(), dense, nn.ReLU(), nn.Dropout(dropout)])
    return Network(layers, _CNN_WIDTH, num_classes)


def rnn(cell: type[nn.LSTM | nn.GRU], units: Sequence[int], dropout: float, num_classes: int) -> Network:
    return Network(nn.Sequential(RowsThenColumn(cell, *units), nn.Dropout(dropout)), units[-1], num_classes)


class RowsThenColumn(nn.Module):
    """Encodes each row of an image pixel by pixel, then the column of those codes."""

    def __init__(self, cell: type[nn.LSTM | nn.GRU], row_units: int, column_units: int) -> None:
        super().__init__()
        self.rows = cell(3, row_units, batch_first=True)
        self.column = cell(row_units, column_units, batch_first=True)

    def forward(self, images: Tensor) -> Tensor:
        codes = self.rows(images.permute(0, 2, 3, 1).flatten(0, 1))[0][:, -1]
        return self.column(codes.unflatten(0, (len(images), -1)))[0][:, -1]


def _for_relu(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    # Under torch's default initialisation the signal fades through the deeper draws, and they stall.
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return layer
