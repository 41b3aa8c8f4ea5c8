"""The rows of a table of predictions, as studies and `predict` write them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

ROW_COLUMNS = ["id", "patient", "slide", "label", "site"]


def with_probabilities(rows: pd.DataFrame, probabilities: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    columns = {f"p_{name}": probabilities[:, at].astype(float).round(8) for at, name in enumerate(classes)}
    predicted = np.array(classes, object)[probabilities.argmax(1)]
    return rows[ROW_COLUMNS].reset_index(drop=True).assign(predicted=predicted, **columns)
