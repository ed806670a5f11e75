"""The robustness figures of ``docs/results.md``."""
