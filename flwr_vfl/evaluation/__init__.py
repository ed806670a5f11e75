"""A model's statistics on held-out rows, their intervals, and the warnings that follow."""
