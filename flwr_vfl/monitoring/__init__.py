"""Drift: how far the rows to score lie from those of the training."""
