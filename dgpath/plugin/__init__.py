"""The plugin machinery: typed options, pluggy hooks, the registry and the tree of settings."""
