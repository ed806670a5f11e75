"""Turning a table into the inputs of a model."""
