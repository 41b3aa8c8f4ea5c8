"""The cohort, its splits and its batches."""
