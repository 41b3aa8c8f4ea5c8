"""Backbones, one to a file."""

PLUGINS = {
    "alexnet": "alexnet:AlexNet",
    "timm": "timm:Timm",
    "cnn3": "cnn3:ThreeLayerCNN",
    "resnet18": "resnet:ResNet18",
    "resnet50": "resnet:ResNet50",
}
