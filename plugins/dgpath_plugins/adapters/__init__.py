"""Ways to adapt a model to a new site."""

PLUGINS = {"anchored": "anchored:Anchored", "prototypes": "prototypes:Prototypes", "refit": "refit:Refit"}
