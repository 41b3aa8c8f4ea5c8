import pytest

from scored_tables import score
from study_files import fake_study


@pytest.fixture(scope="module")
def arms():
    _, predictions, _ = fake_study({"new": 1.0}, sites=("north", "south"), seeds=1, patients=12)
    table = predictions.rename(columns={"holdout": "site"}).drop(columns=["seed", "slide", "predicted"])
    return {arm: rows.drop(columns="algo").reset_index(drop=True) for arm, rows in table.groupby("algo")}


@pytest.fixture(scope="module")
def expected(arms):
    return score(arms).results
