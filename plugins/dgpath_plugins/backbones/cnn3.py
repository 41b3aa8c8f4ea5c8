import math

from torch import nn

from dgpath import Backbone

_FILTERS, _POOL, _WIDTH = (32, 32, 64), 5, 128


class ThreeLayerCNN(Backbone):
    """Three convolutions, each with 5×5 max pooling, and a dense layer of 128. It needs `--weights none`."""

    name = "cnn3"
    learning_rate = 1e-3

    def build(self, input_size: int) -> nn.Module:
        layers: list[nn.Module] = []
        channels, side = 3, input_size
        for filters in _FILTERS:
            # Partial windows count, or a patch under 125 px would pool to nothing.
            pool = nn.MaxPool2d(_POOL, ceil_mode=True)
            # ReLU after the pooling gives the same values for a 25th of the work.
            layers += [nn.Conv2d(channels, filters, 3, padding=1), pool, nn.ReLU()]
            channels, side = filters, math.ceil(side / _POOL)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side**2, _WIDTH), nn.ReLU())
