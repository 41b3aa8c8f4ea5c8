"""Alignment losses, one to a file."""
