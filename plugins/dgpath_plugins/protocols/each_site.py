from dgpath import Fold, Protocol, Splitter, option


class EachSite(Protocol):
    """Leave one site out: each site is held out in turn, and the others train. The default."""

    name = "each-site"

    holdout: list[str] = option([], "The sites to hold out. Default: all but the small ones")

    def folds(self, cohort: Splitter, seed: int) -> list[Fold]:
        return [cohort.hold_out([site], seed) for site in cohort.named(self.holdout) or cohort.large_sites]
