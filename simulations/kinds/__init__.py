"""Benchmarks of event logs, free text and images."""
