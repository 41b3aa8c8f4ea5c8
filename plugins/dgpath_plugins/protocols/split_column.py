from dgpath import Fold, Protocol, Splitter, option


class SplitColumn(Protocol):
    """The table's own split: a column says `train`, `validation` or `test`, and the test rows are scored."""

    name = "split-column"

    split_column: str = option("split", "The column")

    def folds(self, cohort: Splitter, seed: int) -> list[Fold]:
        return [cohort.as_given(cohort.column(self.split_column), seed, "test")]
