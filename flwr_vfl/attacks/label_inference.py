"""A party infers the labels from its gradients (Li et al., 2022), by direction or by norm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.devices import DeviceName, choose_device
from flwr_vfl.heads.head import fit_head, mlp_head
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.models.task import Task
from flwr_vfl.privacy.randomized_response import keep_probability
from flwr_vfl.randomness import seeded

_REGROUPINGS = 10
_FAINTEST = 0.05


@dataclass(frozen=True, kw_only=True)
class LabelInference:
    """A party that follows the protocol, and knows the labels of a few rows in each class.

    Every method returns ``[rows, classes]``, higher for the likelier class. Gradients are all
    that the party was sent, ``[epochs, rows, width]``. `known` is ``[rows]``: a row's class, or -1.
    """

    seed: int = 0
    device: DeviceName = "auto"

    def by_direction(self, gradients: Tensor, known: Tensor) -> Tensor:
        """Cluster the gradients by cosine similarity (k-means), starting from the known rows."""
        gradients, known = self._moved(gradients, known)
        units = nn.functional.normalize(gradients, dim=2, eps=1e-30).transpose(0, 1).flatten(1)
        members = hints = _members(known).to(units)
        if hints.shape[1] > 2:
            # Whitened, because similar classes differ only in low-variance directions.
            _, sizes, directions = torch.linalg.svd(units, full_matrices=False)
            units = units @ directions.T / (sizes + _FAINTEST * sizes[0]).clamp_min(1e-30)
        for _ in range(_REGROUPINGS):
            scores = units @ nn.functional.normalize(members.T @ units, dim=1).T
            members = nn.functional.one_hot(scores.argmax(1), hints.shape[1]).to(units)
        return (scores - scores.mean(1, keepdim=True)).cpu()

    def by_norm(self, gradients: Tensor, known: Tensor) -> Tensor:
        """Compare each row's norms with the known rows'. A rare class gets the larger gradients."""
        gradients, known = self._moved(gradients, known)
        sizes = gradients.norm(dim=2).T.clamp_min(1e-30).log()
        sizes = (sizes - sizes.mean(0)) / sizes.std(0).clamp_min(1e-12)
        members = _members(known).to(sizes)
        centres = members.T @ sizes / members.sum(0).clamp_min(1)[:, None]
        scores = -torch.cdist(sizes, centres).square()
        return (scores - scores.mean(1, keepdim=True)).cpu()

    def with_features(
        self, gradients: Tensor, known: Tensor, inputs: Tensor, epsilon: float
    ) -> Tensor:
        """Combine `by_direction`'s labels, flipped at `epsilon`, with a model of the `inputs`."""
        inferred, classes = self.by_direction(gradients, known).argmax(1), int(known.max()) + 1
        keep = keep_probability(classes, epsilon)
        other = (1 - keep) / (classes - 1)
        flipped = self.from_features(inputs, inferred, classes)
        return posterior((flipped - other) / (keep - other), inferred, epsilon)

    def with_confidence(self, gradients: Tensor, known: Tensor, epsilon: float) -> Tensor:
        """Combine binary labels, flipped at `epsilon`, with the head's confidence in each row.

        A gradient is small where the head agreed with the label. So a head that is shared with
        other parties leaks what their columns predict.
        """
        inferred = self.by_direction(gradients, known).argmax(1)
        sizes = gradients[len(gradients) // 2 :].norm(dim=2).clamp_min(1e-30).log().mean(0).cpu()
        leaning = torch.zeros_like(sizes)
        for label, sign in ((0, 1), (1, -1)):
            rows = inferred == label
            ranks = (sign * sizes[rows]).argsort().argsort()
            leaning[rows] = (ranks + 0.5).to(leaning) / len(ranks)
        # Ranks are more extreme than a head's probabilities. The square root moderates them.
        return posterior(torch.stack([1 - leaning, leaning], dim=1).sqrt(), inferred, epsilon)

    def from_features(self, inputs: Tensor, labels: Tensor, classes: int) -> Tensor:
        """Return each row's class probabilities from a model fitted on the other half of them."""
        inputs, labels = self._moved(inputs.flatten(1), labels)
        task = Task("multiclass", classes)
        generator = torch.Generator().manual_seed(self.seed)
        halves = torch.randperm(len(labels), generator=generator).tensor_split(2)
        probabilities = inputs.new_zeros(len(labels), task.outputs)
        for seen, unseen in (halves, halves[::-1]):
            with seeded(self.seed):
                model = mlp_head(inputs.shape[1], task.outputs).to(inputs)
            validation, train = (
                (inputs[r], labels[r]) for r in seen.tensor_split([len(seen) // 5])
            )
            fit_head(model, task, train, validation, generator)
            probabilities[unseen] = forward_frozen(model, inputs[unseen]).softmax(1)
        return probabilities.cpu()

    def _moved(self, values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        device = choose_device(self.device)
        return values.to(device, torch.float32), labels.to(device)


def posterior(prior: Tensor, flipped: Tensor, epsilon: float) -> Tensor:
    """Return the class probabilities of rows whose labels came out as `flipped`, by Bayes' rule."""
    seen = nn.functional.one_hot(flipped, prior.shape[1]).bool()
    weights = prior.clamp_min(1e-3) * torch.where(seen, 1.0, math.exp(-epsilon))
    return weights / weights.sum(1, keepdim=True)


def _members(known: Tensor) -> Tensor:
    return nn.functional.one_hot(known + 1)[:, 1:]
