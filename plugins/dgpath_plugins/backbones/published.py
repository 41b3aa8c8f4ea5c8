"""What is known of a model that the user names by its repository."""

from typing import TYPE_CHECKING

from dgpath_plugins.backbones import pathology
from dgpath_plugins.backbones.named_encoder import NamedEncoder

if TYPE_CHECKING:
    from dgpath import Cohort

_COPIES = {"kaiko_ai_towards_large_pathology_fms": pathology.KaikoS16, "lunit_dino": pathology.LunitS16}


def named_encoder(repo: str) -> type[NamedEncoder] | None:
    """The built-in encoder whose weights lie in the Hub's repository ``ORG/REPO``."""
    encoders = [
        each for each in vars(pathology).values() if isinstance(each, type) and "source" in vars(each)
    ]
    return next((each for each in encoders if each.source.lower() == repo.lower()), None)


def warnings_about(repo: str, cohort: "Cohort") -> list[str]:
    if encoder := named_encoder(repo):
        advice = f"--backbone {encoder.name} is {repo} with its maker's arguments, colours and pooling."
        return [f"{advice} Under this name they may differ.", *encoder().warnings_for(cohort)]
    family = _COPIES.get(repo.rpartition(".")[2])
    return [each.replace(family.name, repo) for each in family().warnings_for(cohort)] if family else []
