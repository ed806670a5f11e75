"""The epoch schedule against pooled PyTorch, each timed as a whole process."""
