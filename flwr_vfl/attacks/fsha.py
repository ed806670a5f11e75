"""Feature-space hijacking, FSHA (Pasquini et al., 2021), as a hook of the real strategy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flwr_vfl.attacks.fsha_networks import Critic, build_decoder, feature_map
from flwr_vfl.devices import DeviceName, choose_device
from flwr_vfl.models.passes import forward_frozen, forward_training
from flwr_vfl.randomness import seeded
from flwr_vfl.strategies.hooks import Blocks, Hook, HookContext

_BATCH = 64
_GRADIENT_PENALTY = 10.0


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
        Returns a newly initialised bottom like the victim's, which becomes the encoder.
    public : Tensor
        ``[n, ...]``, rows from the same population. None of them need be the party's.
    public_classes : Tensor, optional
        Their labels. The critic then compares class with class, using the job's own labels, which
        ties down what a dense layer otherwise leaves free.
    noise : float
        The party's noise, which the encoder imitates.
    updates : int
        Steps of its own for each release: 1 under the batch schedule, many under the epoch one.
    """

    def __init__(
        self,
        *,
        party: str,
        architecture: Callable[[], nn.Module],
        public: Tensor,
        public_classes: Tensor | None = None,
        noise: float = 0.0,
        updates: int = 1,
        seed: int = 0,
        device: DeviceName = "auto",
    ) -> None:
        self._party, self._noise, self._updates = party, noise, updates
        self._public = public = public.to(choose_device(device), torch.float32)
        self._conditioned = public_classes is not None
        classes = torch.zeros(len(public)) if public_classes is None else public_classes
        self._classes = classes.to(public.device, torch.long)
        self._counts = self._classes.bincount()
        self._by_class, self._starts = (
            self._classes.argsort(),
            self._counts.cumsum(0) - self._counts,
        )
        self._generator = torch.Generator(public.device).manual_seed(seed)
        with seeded(seed):
            self._encoder = architecture().to(public)
            width = forward_frozen(self._encoder, public[:2]).shape[1]
            grid = feature_map(self._encoder, public[:2])
            self._decoder = build_decoder(width, grid, public.shape[1:]).to(public)
            self._critic = Critic(width, grid, len(self._counts)).to(public)
        coder = [*self._encoder.parameters(), *self._decoder.parameters()]
        self._coder_optimizer = torch.optim.Adam(coder, 1e-3, fused=True)
        self._critic_optimizer = torch.optim.Adam(
            self._critic.parameters(), 1e-3, betas=(0.5, 0.9), fused=True
        )

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Learn from the party's release, and return the critic's gradient in place of the real."""
        if self._party not in gradients:
            return gradients
        embeddings = context.received[self._party].detach().to(self._public)
        classes = embeddings.new_zeros(len(embeddings), dtype=torch.long)
        if self._conditioned and context.targets is not None:
            classes = context.targets.to(classes)
        held = context.mask[:, list(context.parties).index(self._party)].nonzero()[:, 0]
        for _ in range(self._updates if len(held) else 0):
            order = torch.randperm(len(held), generator=self._generator, device=classes.device)
            batch = held.to(order)[order[:_BATCH]]
            self._update(embeddings[batch], classes[batch])
        forged = -self._slope(embeddings, classes, create_graph=False) / len(embeddings)
        return gradients | {self._party: forged.to(gradients[self._party])}

    def reconstruct(self, embeddings: Tensor) -> Tensor:
        """Return the rows that the decoder sees in `embeddings` ``[n, width]``."""
        return forward_frozen(self._decoder, embeddings.to(self._public)).cpu()

    def _update(self, private: Tensor, classes: Tensor) -> None:
        rows = self._public[self._draw_like(classes)]
        encoded = forward_training(self._encoder, rows)
        if self._noise:
            draws = torch.empty_like(encoded).normal_(generator=self._generator)
            encoded = encoded + self._noise * draws
        self._coder_optimizer.zero_grad()
        nn.functional.mse_loss(self._decoder(encoded), rows).backward()
        self._coder_optimizer.step()

        encoded = encoded.detach()
        between = torch.lerp(private, encoded, self._uniform(len(private))[:, None])
        penalty = (self._slope(between, classes, create_graph=True).norm(dim=1) - 1).square().mean()
        fake, real = self._critic(torch.cat([private, encoded]), classes.repeat(2)).chunk(2)
        self._critic_optimizer.zero_grad()
        (fake.mean() - real.mean() + _GRADIENT_PENALTY * penalty).backward()
        self._critic_optimizer.step()

    def _draw_like(self, classes: Tensor) -> Tensor:
        """Return a public row of each of `classes`, or of the nearest class that has any."""
        within = (self._uniform(len(classes)) * self._counts[classes]).long()
        return self._by_class[(self._starts[classes] + within).clamp(max=len(self._public) - 1)]

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, device=self._public.device)

    def _slope(self, embeddings: Tensor, classes: Tensor, *, create_graph: bool) -> Tensor:
        embeddings = embeddings.detach().requires_grad_()
        total = self._critic(embeddings, classes).sum()
        return torch.autograd.grad(total, embeddings, create_graph=create_graph)[0]
