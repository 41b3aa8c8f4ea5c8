from collections.abc import Mapping

import timm
from torch import Tensor, nn

from dgpath import Backbone


class ResNet18(Backbone):
    """ResNet-18 with timm's ImageNet weights (resnet18.a1_in1k). Files in torchvision's layout fit too.

    https://arxiv.org/abs/1512.03385
    """

    name = "resnet18"
    learning_rate = 1e-3
    head_names = ("fc",)

    def build(self, input_size: int) -> nn.Module:
        return timm.create_model(self.name, num_classes=0)

    def pretrained_state(self) -> Mapping[str, Tensor]:
        return timm.create_model(f"{self.name}.a1_in1k", pretrained=True, num_classes=0).state_dict()


class ResNet50(ResNet18):
    """ResNet-50 with timm's ImageNet weights (resnet50.a1_in1k). Files in torchvision's layout fit too.

    https://arxiv.org/abs/1512.03385
    """

    name = "resnet50"
