"""What is known of a model that the user names by its repository."""

from dgpath import Cohort
from dgpath_plugins.backbones import pathology
from dgpath_plugins.backbones.named_encoder import NamedEncoder

_COPIES = {"kaiko_ai_towards_large_pathology_fms": pathology.KaikoS16, "lunit_dino": pathology.LunitS16}


def named_encoder(repo: str) -> type[NamedEncoder] | None:
    """The built-in encoder whose weights lie in the Hub's repository ``ORG/REPO``."""
    by_source = {each.source.lower(): each for each in vars(pathology).values() if hasattr(each, "source")}
    return by_source.get(repo.lower())


def warnings_about(repo: str, cohort: Cohort) -> list[str]:
    if encoder := named_encoder(repo):
        advice = f"--backbone {encoder.name} is {repo} with its maker's arguments, colours and pooling."
        return [f"{advice} Under this name they may differ.", *encoder().warnings_for(cohort)]
    family = _COPIES.get(repo.rpartition(".")[2])
    return [each.replace(family.name, repo) for each in family().warnings_for(cohort)] if family else []
