"""The grid of runs and the study folder."""
