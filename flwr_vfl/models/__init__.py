"""Bottoms, heads and how each is trained. Nothing here knows of Flower."""
