"""A model at a new site: checking that it applies there, and adapting it."""
