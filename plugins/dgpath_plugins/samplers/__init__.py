"""Patch samplers, one to a file."""
