"""The figures of ``docs/robustness.md``."""
