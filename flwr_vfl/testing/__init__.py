"""Test a hook on plain tensors, without parties or Flower."""

from flwr_vfl.testing.checks import check_hook
from flwr_vfl.testing.fixtures import fit_hooks, make_context, planted_embeddings, run_hooks

__all__ = ["check_hook", "fit_hooks", "make_context", "planted_embeddings", "run_hooks"]
