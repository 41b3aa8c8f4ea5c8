"""Backbones, one to a file."""
