from scipy.special import expit, logit

from dgpath import LinearAdapter, NewSite, fit_correction, option


class Anchored(LinearAdapter):
    """Refits the head under a Gaussian prior centred on the trained one, as far as the labels call for it.

    The correction is scaled by the probability that the site needs one. That starts from a rehearsal on
    the source sites, and rises or falls with how much better the correction explains the local labels.
    """

    name = "anchored"

    looseness: float = option(15.0, "Prior variance of the change in a slide's logits", gt=0, le=1e4)
    trust: float | None = option(
        None, "Probability that a new site needs a correction. Default: as rehearsed", ge=0, le=1
    )

    def fit(self, site: NewSite) -> None:
        sources = site.sources
        coordinates, logits = sources.space.coordinates(site.descriptors), site.logits / sources.temperature
        found = fit_correction(coordinates, logits, site.labels, site.weights, self.looseness)
        trust = sources.trust if self.trust is None else self.trust
        scale = sources.temperature * expit(logit(trust) + found.log_odds)
        self.set_head(sources, scale * found.weight, scale * found.bias)
