"""Torch's fused Adam, without the wrappers that cost a small network more than its arithmetic."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class LeanAdam(torch.optim.Adam):
    """Takes the steps of ``torch.optim.Adam(fused=True)``, bit for bit, and keeps the same state.

    It runs no optimiser hooks and no profiler marks, and never imports torch's compiler, which
    takes seconds in each new process.
    """

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Adam.load_state_dict)

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(parameters, learning_rate, fused=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients."""
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        (group,) = self.param_groups
        gradients = {p: gradient for p in group["params"] if (gradient := p.grad) is not None}
        if not gradients:
            return
        states = [self.state[p] or self._first_state(p) for p in gradients]
        with torch.no_grad():
            adam(
                list(gradients),
                list(gradients.values()),
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=0.0,
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )

    # Tells the base class not to wrap it.
    step.hooked = True  # type: ignore[attr-defined]

    def _first_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise RuntimeError("Adam takes no sparse gradients. Use optimizer = 'sgd'.")
        state: dict[str, Tensor] = self.state[parameter]
        state["step"] = parameter.new_zeros((), dtype=torch.float32)
        state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
        return state
