"""A party's side of one stage of the sums: read the last set, and compute the next."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.learners.cross_fitting import CrossFitted
from flwr_vfl.learners.kernel.model import KernelModel, SumsFit, as_arrays, as_tensors
from flwr_vfl.learners.model import LocalModel
from flwr_vfl.models.task import Loss
from flwr_vfl.protocol.lattice import CiphertextError
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.protocol.sums import GRADIENT_STEPS, MaskedSums, SumsShape, digest_of

if TYPE_CHECKING:
    from flwr_vfl.schedules.one_shot import OneShotStep


class PartySums:
    """Goes on from the `state` that an earlier stage left, with what `request` brings.

    A repeated stage forgets what its first run added, so it gives the same answer.
    """

    def __init__(
        self,
        model: LocalModel,
        inputs: Tensor,
        loss: Loss,
        request: "OneShotStep",
        state: Mapping[str, Tensor],
    ) -> None:
        assert isinstance(model.learner, CrossFitted)
        self._learner, self._request, stage = model.learner, request, request.stage
        self._model = model
        base, deviations = request.base, request.deviations
        if base is None or deviations is None or base.shape != (model.width,):
            raise _malformed("no base")
        if not ((base > 0) & (base < 1)).all():
            raise _malformed("a base that is not between 0 and 1")
        self._shape, self._deviations = SumsShape(len(inputs), model.width), deviations[1:]
        saved = as_arrays({k[2:]: v for k, v in state.items() if k.startswith(f"{stage - 1}/")})
        if stage and not saved:
            raise RefusedError(Refusal.LOST_STATE, "The earlier sums are not in the store.")
        rows = inputs.cpu().numpy()
        rows = rows if len(rows) == len(summed := self._shape.summed) else rows[summed]
        noise = deviations[0] * len(rows) / len(inputs)
        self._fit = SumsFit(self._learner.columns, rows, loss, base.numpy(), noise, saved)
        if stage:
            self._read(stage - 1, request.sums)

    @property
    def fit(self) -> SumsFit:
        """All that the party knows of the labels so far."""
        return self._fit

    def answer(self) -> tuple[Tensor, int]:
        """Return the masked sums of this stage's set, and how many features they have."""
        fit, request, number = self._fit, self._request, self._request.stage
        expected = (len(self._shape.summed), self._shape.outputs)
        gradient = request.integers if request.ciphertexts is None else request.ciphertexts
        if gradient is None or (gradient is request.integers and gradient.shape != expected):
            raise _malformed("no gradient for these rows")
        fit.plan(number, self._deviations[number], self._shape.most_features)
        sums, features = self._set(number), partial(fit.measured, number)
        digest = digest_of(gradient.numpy(), fit.inputs, *(fit.state[k] for k in sorted(fit.state)))
        self._model.count_sums(digest.hex(), sums.count * self._shape.outputs)
        fit.state["digest"] = np.frombuffer(digest, np.uint8)
        if gradient is request.integers:
            masked = sums.plain(features, gradient.long().numpy(), digest)
            return torch.from_numpy(masked).double().flatten(), sums.count
        try:
            content = sums.encrypted(features, gradient.numpy().tobytes(), digest)
        except CiphertextError as error:
            raise _malformed(f"an encrypted gradient that cannot be read: {error}") from error
        return torch.frombuffer(bytearray(content), dtype=torch.uint8), sums.count

    def finish(self) -> KernelModel:
        """Return the model that both sets give."""
        return self._fit.finish()

    def state(self) -> dict[str, Tensor]:
        """Return what the next stage needs."""
        return {f"{self._request.stage}/{k}": v for k, v in as_tensors(self._fit.state).items()}

    def _read(self, number: int, noisy: Tensor | None) -> None:
        fit, masked = self._fit, self._set(number)
        if noisy is None or len(noisy) != masked.count * self._shape.outputs:
            raise _malformed("other sums than were asked for")
        if not ((noisy >= 0) & (noisy < self._shape.modulus)).all():
            raise _malformed("sums beyond the modulus")
        sums = masked.unmask(
            noisy.long().view(masked.count, -1).numpy(), fit.state["digest"].tobytes()
        )
        centre = np.rint(GRADIENT_STEPS * fit.base) / GRADIENT_STEPS
        fit.receive(number, -sums, self._deviations[number], centre)

    def _set(self, number: int) -> MaskedSums:
        keys = (self._learner.key_for("sums", number), self._request.model)
        return MaskedSums(self._shape, self._fit.width(number), *keys)


def _malformed(what: str) -> RefusedError:
    return RefusedError(Refusal.MALFORMED, f"The request has {what}.")
