"""Benchmarks of a deployment: real processes, private matching, and encodings."""
