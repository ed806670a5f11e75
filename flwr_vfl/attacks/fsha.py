"""Feature-space hijacking, FSHA (Pasquini et al., 2021), as a hook of the real strategy."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from flwr_vfl.attacks.fsha_networks import Critic, fit_pilot
from flwr_vfl.devices import DeviceName, choose_device
from flwr_vfl.hooks.server import Blocks, Hook, HookContext
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.randomness import seeded

BATCH = 128
_GRADIENT_PENALTY = 10.0
# The critic's steps for each release, and the factor on the party's step size at the end.
_UPDATES: dict[str, int] = {"batch": 3, "epoch": 60}
_LAST_PACE: dict[str, float] = {"batch": 0.02, "epoch": 0.1}


class Hijack(Hook):
    """A label holder that trains a party towards embeddings which it can decode.

    It fits an autoencoder to public rows like the party's, and sends the gradients of a WGAN-GP
    critic that tells the party's embeddings from its own encoder's. The strategy copies a hook
    that it is given, so pass ``lambda: hijack`` to keep hold of this one.

    Parameters
    ----------
    party : str
        The victim.
    architecture : callable
        Returns a newly initialised bottom like the victim's.
    public : Tensor
        ``[n, ...]``, rows from the same population. None of them need be the party's.
    steps : int
        How many gradients the training will send, under `schedule`.
    public_classes : Tensor, optional
        Their labels. The critic is then conditioned on the class, using the job's own labels.
        Otherwise a dense layer can match the distribution without matching the rows.
    clip, noise : float
        The party's release limits, which the encoder imitates.
    """

    def __init__(
        self,
        *,
        party: str,
        architecture: Callable[[], nn.Module],
        public: Tensor,
        steps: int,
        schedule: str = "batch",
        public_classes: Tensor | None = None,
        clip: float | None = None,
        noise: float = 0.0,
        seed: int = 0,
        device: DeviceName = "auto",
    ) -> None:
        self._party, self._steps, self._schedule, self._sent = party, steps, schedule, 0
        public = public.to(choose_device(device), torch.float32)
        self._conditioned = public_classes is not None
        classes = torch.zeros(len(public)) if public_classes is None else public_classes
        classes = classes.to(public.device, torch.long)
        self._counts, self._by_class = classes.bincount(), classes.argsort()
        self._starts = self._counts.cumsum(0) - self._counts
        self._generator = torch.Generator(public.device).manual_seed(seed)
        with seeded(seed, public.device):
            self._pilot = pilot = fit_pilot(architecture().to(public), public, clip, noise)
            self._critic = Critic(pilot, len(self._counts)).to(public)
        self._optimizer = torch.optim.Adam(
            self._critic.parameters(), 3e-3, betas=(0.5, 0.9), fused=True
        )
        # A convolutional victim needs fewer critic steps, and each costs more.
        self._updates = _UPDATES[schedule] // (1 if pilot.grid is None else 3)

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Learn from the party's release, and return the critic's gradient in place of the real."""
        if self._party not in gradients:
            return gradients
        embeddings = context.received[self._party].detach().to(self._pilot.codes) / self._pilot.unit
        classes = embeddings.new_zeros(len(embeddings), dtype=torch.long)
        if self._conditioned and context.targets is not None:
            classes = context.targets.to(classes)
        held = context.mask[:, list(context.parties).index(self._party)].nonzero()[:, 0]
        if not len(held):
            return gradients
        for _ in range(self._updates):
            batch = held.to(classes)[self._uniform(len(held)).argsort()[:BATCH]]
            self._update(embeddings[batch], classes[batch])
        forged = -self._slope(embeddings, classes, create_graph=False) / len(embeddings)
        return gradients | {self._party: self._slowed(forged, held).to(gradients[self._party])}

    def reconstruct(self, embeddings: Tensor) -> Tensor:
        """Decode `embeddings` ``[n, width]`` into inputs ``[n, ...]``."""
        return forward_frozen(self._pilot.decoder, embeddings.to(self._pilot.codes)).cpu()

    def _slowed(self, forged: Tensor, held: Tensor) -> Tensor:
        """Change the gradient so that the party's step size decays and its embeddings converge."""
        pace: float = _LAST_PACE[self._schedule] ** (self._sent / self._steps)
        self._sent += 1
        if self._schedule == "batch":
            # Adam rescales by a long average, which lags behind gradients that keep shrinking.
            return pace * forged
        # The party divides by the gradients' root mean square, which one decoy row can inflate.
        decoy = forged.square().sum().sqrt() * math.sqrt(pace**-2 - 1)
        forged[held[self._sent % len(held)], 0] += decoy
        return forged

    def _update(self, private: Tensor, classes: Tensor) -> None:
        # A class without public rows uses a row of the next class.
        within = (self._uniform(len(classes)) * self._counts[classes]).long()
        rows = self._by_class[(self._starts[classes] + within).clamp(max=len(self._by_class) - 1)]
        public = self._pilot.codes[rows] / self._pilot.unit
        between = torch.lerp(private, public, self._uniform(len(private))[:, None])
        steepness = self._slope(between, classes, create_graph=True).norm(dim=1)
        penalty = (steepness - 1).relu().square().mean()
        fake, real = self._critic(torch.cat([private, public]), classes.repeat(2)).chunk(2)
        self._optimizer.zero_grad()
        (fake.mean() - real.mean() + _GRADIENT_PENALTY * penalty).backward()
        self._optimizer.step()

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, device=self._counts.device)

    def _slope(self, embeddings: Tensor, classes: Tensor, *, create_graph: bool) -> Tensor:
        embeddings = embeddings.detach().requires_grad_()
        total = self._critic(embeddings, classes).sum()
        return torch.autograd.grad(total, embeddings, create_graph=create_graph)[0]
