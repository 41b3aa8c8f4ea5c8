from types import MappingProxyType

from dgpath import Fold, InputError, Protocol, Splitter, option


class ExternalSites(Protocol):
    """An external test set: one model trains on the other sites, and each test site is scored."""

    name = "test-sites"
    check_settings = MappingProxyType({"test_site": ["a", "b"]})

    test_site: list[str] = option([], "The sites to test on")

    def folds(self, cohort: Splitter, seed: int) -> list[Fold]:
        if not self.test_site:
            raise InputError("Name the sites to test on with --test-site.")
        return [cohort.hold_out(cohort.named(self.test_site), seed)]
