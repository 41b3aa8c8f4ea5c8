from types import MappingProxyType

from .erm import ERM


class SWAD(ERM):
    """ERM with its weights averaged over the valley of the validation loss (Cha et al. 2021).

    https://arxiv.org/abs/2102.08604
    """

    name = "swad"
    defaults = MappingProxyType({"train.swad": True})
