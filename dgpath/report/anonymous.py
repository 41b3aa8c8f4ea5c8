"""A study's results without the ids and paths that its report must not pass on.

The page, figures and tables go to co-authors and journals, so they are drawn from `anonymous` results alone.
"""

import re
import shlex
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

HIDDEN = "…"
# These options hold a path however their value looks, or pick rows by any column, the patient's included.
_PRIVATE_OPTION = re.compile(
    r"data|inputs|config|suite|manifest|clinical|features|root|regions|weights|plugins?|out|cache|store"
    r"|existing|where|merge|.*(sheet|file|folder|dir|path)s?"
)
# ORG/REPO names a published model, so in these options one slash does not make a path.
_NAME_OPTIONS = ("model", "backbone", "encoder", "name", "algo", "baseline")
_PATH = re.compile(
    r"""(^|[\s=:+,"'])(~|\.{0,2}[/\\])  # It starts at home, here or at the root,
    | [/\\][^+]*[/\\] | local-dir:      # or goes through two folders,
    | \.(csv|tsv|xlsx|parquet|json|toml|py|pth?|ckpt|bin|safetensors|np[yz]|h5|png|jpe?g|tiff?|svs)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_ID_ROLES = ("id", "patient", "slide", "path")
_FOLDERS = re.compile(r"[^+]*[/\\](.*[/\\])?")


def anonymous(results: dict[str, Any]) -> dict[str, Any]:
    """A copy of ``results`` that names no patient, slide or path. ``aliases`` gives the arms' new names."""
    aliases = _arm_aliases(results)
    results = _renamed(results, aliases) if aliases else results
    id_columns = {*_ID_ROLES, *(results["config"]["table"].get(f"{role}_column") for role in _ID_ROLES)}
    arms = [_settings(arm) | {key: arm[key] for key in ("name", "baselines")} for arm in results["arms"]]
    stored_model = {"model": _settings(results["model"])} if "model" in results else {}
    return results | {
        "aliases": aliases,
        "command": _command(results["command"]),
        "config": _settings(results["config"]),
        "arms": arms,
        "cohort": _cohort(results["cohort"], id_columns),
        "plugins": [each | {"doc": _doc(each["doc"])} for each in results.get("plugins", [])],
        # An error may quote anything that its run was reading.
        "failures": [failure | {"error": HIDDEN} for failure in results["failures"]],
        # Where most groups are one patient, the groups' names are ids, whatever their column is called.
        "subgroups": [
            by for by in results["subgroups"] if by["column"] not in id_columns and _are_groups(by["groups"])
        ],
        **stored_model,
    }


def _are_groups(groups: list[dict[str, Any]]) -> bool:
    return 2 * sum(group["patients"] > 1 for group in groups) >= max(len(groups), 1)


def anonymous_suite(results: dict[str, Any]) -> dict[str, Any]:
    """The same for a suite's results."""
    return _renamed(results, _arm_aliases(results)) | {"command": _command(results["command"])}


def _cohort(cohort: dict[str, Any], id_columns: Collection[str]) -> dict[str, Any]:
    return cohort | {
        "name": HIDDEN,
        "encoder": _settings(cohort.get("encoder"), "encoder"),
        "warnings": cohort["shareable_warnings"],
        "withheld_warnings": len(cohort["warnings"]) - len(cohort["shareable_warnings"]),
        "characteristics": [each for each in cohort["characteristics"] if each["name"] not in id_columns],
    }


def _arm_aliases(results: dict[str, Any]) -> dict[str, str]:
    """Arms that are named after a path keep its last part, with their place among the arms."""
    inputs = [Path(source).absolute() for source in results.get("config", {}).get("inputs", [])]
    folders = tuple(f"{name}/" for path in inputs for name in (path.name, path.parent.name))
    return {
        name: f"{_FOLDERS.sub('', name)} ({number})"
        for number, name in enumerate(results["summary"], 1)
        if _FOLDERS.search(name) and (_PATH.search(name) or name.startswith(folders))
    }


def _renamed(value: Any, aliases: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {aliases.get(key, key): _renamed(each, aliases) for key, each in value.items()}
    if isinstance(value, list):
        return [_renamed(each, aliases) for each in value]
    if not isinstance(value, str):
        return value
    # Warnings quote an arm's name within a sentence.
    for name, alias in aliases.items():
        value = alias if value == name else value.replace(f"'{name}'", f"'{alias}'")
    return value


def _settings(value: Any, option: str = "") -> Any:
    """``value``, with `HIDDEN` in place of each path in it."""
    if isinstance(value, dict):
        return {key: _settings(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_settings(each, option) for each in value]
    if not isinstance(value, str) or value in ("pretrained", "none"):
        return value
    may_be_private = "=" in value or ("/" in value and option not in _NAME_OPTIONS)
    return HIDDEN if may_be_private or _PRIVATE_OPTION.fullmatch(option) or _PATH.search(value) else value


def _doc(text: str) -> str:
    """A plugin's docstring, with `HIDDEN` in place of each path that is not a link."""
    return re.sub(
        r"\S+", lambda word: HIDDEN if _PATH.search(word[0]) and "https://" not in word[0] else word[0], text
    )


def _command(line: str) -> str:
    """The command line, with `HIDDEN` in place of each path."""
    words = shlex.split(re.sub(r"( --[\w-]+)=", r"\1 ", line))
    shown = words[:2]
    for before, word in pairwise(words[1:]):
        if word.startswith("--"):
            shown.append(word)
            continue
        key, equals, value = word.partition("=") if before == "--set" else ("", "", word)
        option = key or (before if before.startswith("--") else "inputs")
        value = _settings(value, re.split(r"[.-]", option)[-1])
        shown.append(key + equals + HIDDEN if value == HIDDEN else shlex.quote(word))
    return " ".join(shown)
