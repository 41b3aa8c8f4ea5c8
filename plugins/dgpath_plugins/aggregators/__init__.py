"""Aggregators, one to a file."""
