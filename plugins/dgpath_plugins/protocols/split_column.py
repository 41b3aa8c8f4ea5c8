from dgpath import Fold, InputError, Protocol, Splitter, option


class SplitColumn(Protocol):
    """The table's own split: a column says `train`, `validation` or `test`, and the test rows are scored."""

    name = "split-column"

    split_column: str = option("split", "The column")

    def folds(self, cohort: Splitter, seed: int) -> list[Fold]:
        fold = cohort.as_given(cohort.column(self.split_column), seed, "test")
        if not (fold.is_held_out.any() and fold.is_source.any()):
            raise InputError(f"The column {self.split_column} needs rows marked train, and rows marked test.")
        return [fold]
