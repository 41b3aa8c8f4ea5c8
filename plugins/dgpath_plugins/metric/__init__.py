"""Metric losses, one to a file."""
