"""Transforms, one to a file."""
