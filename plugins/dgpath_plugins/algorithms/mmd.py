from dgpath import AlignmentLoss, part

from .coral import CORAL


class MMD(CORAL):
    """Kernel alignment (Li et al. 2018): the source sites' features should have the same distribution.

    https://doi.org/10.1109/CVPR.2018.00566
    """

    name = "mmd"

    alignment: AlignmentLoss = part("mmd", "Aligns every pair of source sites")
