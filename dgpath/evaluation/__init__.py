"""Metrics, statistics and embeddings."""
