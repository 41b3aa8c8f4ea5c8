from torch import nn

from dgpath import Backbone


class Tiny(Backbone):
    """One convolution, with BatchNorm and dropout so that a run has statistics and random state to lose."""

    name = "tiny"
    learning_rate = 0.01

    def build(self, input_size):
        layers = nn.Conv2d(3, 6, 3, stride=2), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1))
