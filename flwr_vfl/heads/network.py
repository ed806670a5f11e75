"""A final head that is a torch network: the built-in MLP, or a user's own module."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from flwr_vfl.errors import InputError
from flwr_vfl.heads.balancing import fit_plain_or_balanced
from flwr_vfl.heads.calibration import fit_rescaling, fit_top, flatten_top, rescale
from flwr_vfl.heads.final import FinalHead, HeadPlan
from flwr_vfl.heads.head import Examples, Head, fit_head, head_inputs, mlp_head
from flwr_vfl.models.passes import check_trainable, forward_frozen, output_width

_BUILT_IN = {"mlp": mlp_head, "additive": None}
_CALIBRATION = ("rescaling", "top", "ceiling", "shift")


class NetworkHead(FinalHead):
    """Fitted by Adam with early stopping, and then calibrated by `flwr_vfl.heads.calibration`."""

    def __init__(self, plan: HeadPlan, like: Tensor) -> None:
        super().__init__(plan, like)
        source, inputs = plan.source.resolve(_BUILT_IN), sum(plan.widths.values())
        size = plan.widths if isinstance(source, type) and issubclass(source, Head) else inputs
        wanted = plan.task.outputs
        self.module = plan.source.build(nn.Module, size, wanted, built_in=_BUILT_IN).to(like)
        self._calibration: dict[str, Tensor] = {}
        self._widths, self._is_built_in = list(plan.widths.values()), source is mlp_head
        mask = torch.ones(2, len(plan.widths), dtype=torch.bool, device=like.device)
        example, *more = head_inputs(self.module, like.new_zeros(2, inputs), mask)
        if (outputs := output_width(self.module, example, "head", *more)) != wanted:
            raise InputError(
                f"The head gives {outputs} numbers per row, and this task needs {wanted}: one "
                "per class (two for a binary task), or one per regression target."
            )
        check_trainable(self.module, "head")

    def _fit(self, train: Examples, validation: Examples, generator: torch.Generator) -> None:
        link, self._calibration = self.link, {}
        task, widths = replace(self.task, link=link), self._widths
        if self._is_built_in and task.kind == "binary" and not task.from_scores and len(widths) > 1:
            assert isinstance(self.module, nn.Sequential)
            fit_plain_or_balanced(self.module, task, widths, train, validation, generator)
        else:
            fit_head(self.module, task, train, validation, generator)
        if link.zeros:
            scores = forward_frozen(
                self.module, *head_inputs(self.module, train.features, train.mask)
            )
            if link.is_log:
                # Beyond its training rows a network goes on straight, which a log link explodes.
                self._calibration["ceiling"] = (2 * link.relative(train.targets).amax(0)).log()
                scores = scores.minimum(self._calibration["ceiling"])
            self._calibration["shift"] = link.balance(scores, train.targets, train.weights)

    def calibrate(self, known: Examples, is_validation: Tensor) -> Tensor | None:
        """Rescale the logits, and for two classes flatten the highest of them."""
        self._calibration = {}
        scores = forward_frozen(self.module, *head_inputs(self.module, known.features, known.mask))
        held_out = known._replace(features=scores).take(is_validation)
        rescaling = fit_rescaling(self.task, held_out.features, held_out.targets, held_out.weights)
        if rescaling is not None:
            self._calibration["rescaling"] = rescaling.to(scores)
            scores = rescale(scores, rescaling)
        is_binary = self.task.kind == "binary"
        if is_binary and (top := fit_top(scores, known.targets, known.weights)) is not None:
            self._calibration["top"] = top.to(scores)
        return rescaling

    def scores(self, features: Tensor, mask: Tensor, nobody: Tensor, baseline: Tensor) -> Tensor:
        """Return the calibrated scores, and the `baseline` for the rows that `nobody` holds."""
        scores = self.module(*head_inputs(self.module, features, mask))
        if "rescaling" in self._calibration:
            scores = rescale(scores, self._calibration["rescaling"])
        if "top" in self._calibration:
            scores = flatten_top(scores, self._calibration["top"])
        if "ceiling" in self._calibration:
            scores = scores.minimum(self._calibration["ceiling"])
        if "shift" in self._calibration:
            scores = scores + self._calibration["shift"]
        return torch.where(nobody[:, None], baseline, self.link.values(scores))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the module's weights under ``head/``, and any calibration."""
        return super().state_dict() | self._calibration

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        super().load_state_dict(state)
        self._calibration = {key: state[key] for key in _CALIBRATION if key in state}
