"""Ways to split a cohort into folds."""

PLUGINS: dict[str, str] = {}
