"""Adam whose steps commute with a rotation of a dense layer's inputs."""

from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT


class InvariantAdam(torch.optim.Optimizer):
    """Adam with one second moment for each output unit of a weight matrix ``[out, in]``.

    Stock Adam scales every coordinate on its own, so ``{X, W}`` and ``{XU, UᵀW}`` differ from the
    first step. A rotation keeps the mean square of a unit's gradient, so scaling by that extends
    Lemma 1 of Semenov et al. (2024) to Adam. Every other parameter gets exactly stock Adam's step.

    The invariance is exact for square rotations. A widening one spreads the same gradient over
    more columns, which multiplies that layer's step by ``sqrt(outputs / features)``.

    Parameters
    ----------
    params : iterable
        Parameters or parameter groups, as for any optimiser.
    shared : Iterable[nn.Parameter], optional
        The weights among them that get one second moment per row. By default, every parameter with
        two dimensions, so that a rotation may precede any dense layer.
    lr, betas, eps, weight_decay
        As for ``torch.optim.Adam``.
    """

    def __init__(
        self,
        params: ParamsT,
        shared: Iterable[nn.Parameter] | None = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if isinstance(params, nn.Module):
            raise TypeError("Pass the module's parameters: InvariantAdam(module.parameters()).")
        if isinstance(shared, int | float | Tensor):
            raise TypeError(
                "The second argument is a list of weights. Name the learning rate, as in lr=0.001."
            )
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ValueError("lr, eps and weight_decay must be at least 0, and betas in [0, 1).")
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        self._shared = None if shared is None else set(shared)
        optimised = {p for group in self.param_groups for p in group["params"]}
        if self._shared and not self._shared <= optimised:
            raise ValueError("Every shared weight must be among the optimised parameters.")

    def __getstate__(self) -> dict[str, Any]:
        # The base class copies only the attributes it knows.
        return {**super().__getstate__(), "_shared": self._shared}

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return the closure's loss if any."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if gradient.is_sparse or gradient.is_complex():
            raise RuntimeError("InvariantAdam needs dense, real gradients.")
        if group["weight_decay"]:
            gradient = gradient.add(parameter, alpha=group["weight_decay"])
        square = gradient.square()
        is_shared = parameter.ndim == 2 if self._shared is None else parameter in self._shared
        if is_shared:
            square = square.mean(dim=-1, keepdim=True)

        state = self.state[parameter]
        if not state:
            state["step"] = torch.tensor(0)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(square)
        step = int(state["step"].add_(1))
        beta1, beta2 = group["betas"]
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].lerp_(square, 1 - beta2)

        scale = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt_().add_(group["eps"])
        parameter.addcdiv_(state["exp_avg"], scale, value=-group["lr"] / (1 - beta1**step))
