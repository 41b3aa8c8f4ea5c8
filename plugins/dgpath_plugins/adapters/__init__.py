"""Ways to adapt a model to a new site."""

PLUGINS: dict[str, str] = {}
