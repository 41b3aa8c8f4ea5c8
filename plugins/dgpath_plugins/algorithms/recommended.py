from types import MappingProxyType

from .erm import ERM


class Recommended(ERM):
    """The recipe to try first: ERM with HED stain augmentation and weight averaging."""

    name = "recommended"
    transforms = ("hed",)
    defaults = MappingProxyType({"train.swad": True, "hed.sigma": 0.05})
