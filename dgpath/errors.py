"""The error that means "the input is wrong", and help with wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the fix; the command exits with status 2."""


class NewerFormatError(InputError):
    """A stored file comes from a later release, and must be left as it is."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that is not among ``known``, with the nearest one that is."""
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
    return InputError(f"Unknown {what} '{name}'.{hint} {listing}")
