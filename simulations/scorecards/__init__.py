"""Scorecards against pooled and federated trees, and what their bounds give."""
