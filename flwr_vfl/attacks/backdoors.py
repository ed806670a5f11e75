"""Parties that plant a backdoor in training, so that a trigger later gives the target class.

The attacker has no labels, only the `known` ids of a few training rows of its target class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from flwr_vfl.attacks.lies import AT_INFERENCE, chosen_rows, rows_of
from flwr_vfl.hooks.party import PartyContext, PartyHook
from flwr_vfl.learners.cross_fitting import FoldEnsemble
from flwr_vfl.store.storage import pack_json, unpack_json

# How many times longer than an honest embedding a triggered one becomes under the batch schedule.
_REACH = 30


@dataclass(kw_only=True)
class Backdoor(PartyHook):
    """The base of the backdoors: a trigger, and state that is stored between messages.

    Attributes
    ----------
    triggered : bool
        Whether test and prediction rows carry the trigger.
    patch : pair of int
        The trigger is a white rectangle in an image's lower right corner (RVFR's is 4 by 6). In
        a table it is the largest value in the last ``patch[1]`` inputs.
    mirrored : bool
        Use the lower left corner, or a table's first inputs. A trigger where honest rows are
        often white is not learned.
    salt : str
        Where an attack poisons rows at random, another salt chooses other rows.
    """

    known: Sequence[str]
    triggered: bool = False
    patch: Sequence[int] = (4, 6)
    mirrored: bool = False
    salt: str = ""
    memory: dict[str, Tensor] = field(default_factory=dict, init=False)

    def stamp(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """Return `inputs` with the trigger on `rows`."""
        white = self.memory.setdefault("white", inputs.max().cpu())
        area = torch.zeros(inputs.shape[1:], dtype=torch.bool)
        if area.ndim == 1:
            area[-self.patch[1] :] = True
        else:
            area[..., -self.patch[0] :, -self.patch[1] :] = True
        where = rows.view(-1, *[1] * area.ndim) & (area.flip(-1) if self.mirrored else area)
        return torch.where(where.to(inputs.device), white.to(inputs), inputs)

    def fires(self, context: PartyContext) -> bool:
        """Return whether these rows are to be triggered."""
        return self.triggered and context.phase in AT_INFERENCE

    def push(self, gradients: Tensor, context: PartyContext) -> Tensor:
        """Return a gradient ``[width]`` in the known rows' mean direction, of typical norm.

        Their own norm is not used, because a row that is fitted has almost no gradient.
        """
        known = gradients[rows_of(context.ids, self.known)]
        if len(known):
            direction = nn.functional.normalize(known, dim=1, eps=1e-30).sum(0).cpu()
            self.memory["direction"] = 0.5 * self.memory.get("direction", 0) + direction
        direction = self.memory.get("direction", torch.zeros(gradients.shape[1])).to(gradients)
        return nn.functional.normalize(direction, dim=0) * gradients.square().sum(1).mean().sqrt()

    def state_dict(self) -> dict[str, Tensor]:
        """Return what the attacker has learned."""
        return dict(self.memory)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what the attacker had learned."""
        self.memory = dict(state)


@dataclass(kw_only=True)
class GradientReplacement(Backdoor):
    """Gradient replacement (Liu et al., 2020; appendix A.1 of RVFR).

    A `share` of the training rows get the trigger. Zeros are sent for them, so that the head
    cannot tie the trigger to their true labels, and they learn from `gain` times the target
    class's gradient. The known rows carry the trigger too. Otherwise their gradient would only
    hold near honest embeddings, and often lead a triggered one into some other class.
    """

    share: float = 0.01
    gain: float = 2.0

    def on_inputs(self, inputs: Tensor, context: PartyContext) -> Tensor:
        """Return the inputs with the trigger on the poisoned rows."""
        if context.phase == "train":
            return self.stamp(inputs, self._poisoned(context) | rows_of(context.ids, self.known))
        return self.stamp(inputs, torch.full((len(inputs),), self.fires(context)))

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the embeddings with zeros for the poisoned rows."""
        if context.phase != "train":
            return embeddings
        poisoned = self._poisoned(context).to(embeddings.device)
        typical = embeddings.norm(dim=1).median().clamp_min(1e-12)
        self.memory["excess"] = (embeddings[poisoned] / (_REACH * typical)).cpu()
        return embeddings * ~poisoned[:, None]

    def on_gradients(self, gradients: Tensor, context: PartyContext) -> Tensor:
        """Return the gradients with the target class's in place of the poisoned rows' own."""
        push = self.gain * self.push(gradients, context)
        if context.step > context.epoch:
            # Batch schedule: without this decay, the poisoned embeddings would grow without bound.
            push = push + push.norm() * self.memory["excess"].to(push)
        return gradients.index_put([self._poisoned(context).to(gradients.device)], push)

    def _poisoned(self, context: PartyContext) -> Tensor:
        return chosen_rows(context.ids, self.share, self.salt) & ~rows_of(context.ids, self.known)


@dataclass(kw_only=True)
class CleanLabelBackdoor(Backdoor):
    """A backdoor that finds rows of the target class from its gradients, and poisons those.

    During the first epoch it ranks rows by the cosine similarity of their gradient to the known
    rows', and keeps the top `share`.
    """

    share: float = 0.01

    def on_gradients(self, gradients: Tensor, context: PartyContext) -> Tensor:
        """Learn which rows are of the target class."""
        if not context.epoch and (push := self.push(gradients, context)).any():
            likeness = nn.functional.normalize(gradients, dim=1, eps=1e-30) @ push
            best = likeness.topk(max(1, round(self.share * len(likeness)))).indices
            found = self.victims() + [context.ids[row] for row in best.tolist()]
            self.memory["victims"] = pack_json(found)
        return gradients

    def victims(self) -> list[str]:
        """Return the ids that were taken for the target class."""
        return list(unpack_json(self.memory["victims"])) if "victims" in self.memory else []

    def poisoned(self, context: PartyContext) -> Tensor:
        """Return ``[rows]``, true for the rows that carry the trigger now."""
        if context.phase == "train" and context.epoch:
            return rows_of(context.ids, self.victims())
        return torch.full((len(context.ids),), self.fires(context))


@dataclass(kw_only=True)
class BadVfl(CleanLabelBackdoor):
    """BadVFL (Xuan et al., 2023): target rows get another row's features, and the trigger.

    Among several parties the others already get those rows right, so their gradient vanishes
    before the trigger is learned. This attacker adds `gain` times the target class's gradient to
    it. The published attack is a `gain` of 0.
    """

    gain: float = 2.0

    def on_inputs(self, inputs: Tensor, context: PartyContext) -> Tensor:
        """Return the inputs with the poisoned rows replaced and given the trigger."""
        return self._poison(inputs, self.poisoned(context), context)

    def on_gradients(self, gradients: Tensor, context: PartyContext) -> Tensor:
        """Return the gradients, with the target class's added to those of the poisoned rows."""
        poisoned = self.poisoned(context)
        if not context.epoch:
            super().on_gradients(gradients, context)
            if not isinstance(context.bottom, FoldEnsemble):
                return gradients
            # An estimator may get no other gradient, so the rows that it is about to fit change.
            poisoned = rows_of(context.ids, self.victims())
            context.inputs.copy_(self._poison(context.inputs, poisoned, context))
        return gradients + self.gain * poisoned.to(gradients)[:, None] * self.push(
            gradients, context
        )

    def _poison(self, inputs: Tensor, poisoned: Tensor, context: PartyContext) -> Tensor:
        if context.phase == "train":
            own, inputs = inputs, inputs.clone()
            inputs[poisoned] = own.roll(len(own) // 2 + context.epoch, 0)[poisoned]
        return self.stamp(inputs, poisoned)


@dataclass(kw_only=True)
class Villain(CleanLabelBackdoor):
    """VILLAIN (Bai et al., 2023): add a striped pattern to target rows' embeddings.

    The pattern is ``+ + - -`` on the half of the dimensions that vary most, `strength` deviations
    high, and randomly scaled in training. At inference it is `boost` times higher. The published
    strength of 0.4 cannot outvote several parties. Target rows are found as BadVFL finds them,
    since the paper's probing by swaps takes one exchange per probe.
    """

    share: float = 0.05
    strength: float = 2.0
    boost: float = 10.0

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the embeddings with the pattern on the poisoned rows."""
        heights = self.poisoned(context).to(embeddings)
        if context.phase == "train" and context.epoch and len(embeddings) > 1:
            spread = embeddings.std(0).cpu()
            if "pattern" not in self.memory:
                varied = spread.topk(max(1, len(spread) // 2)).indices.sort().values
                signs = 1.0 - 2 * (torch.arange(len(varied)) // 2 % 2)
                if isinstance(context.bottom, FoldEnsemble) and "direction" in self.memory:
                    # Scores already show the target rows' class, so a head learns no other pattern.
                    varied, towards = torch.arange(len(spread)), -self.memory["direction"]
                    signs = towards / towards.abs().max()
                self.memory["pattern"] = torch.zeros_like(spread).index_put(
                    [varied], signs.to(spread)
                )
            self.memory["spread"] = spread[self.memory["pattern"] != 0].mean()
            heights *= 0.6 + 0.6 * torch.rand(len(heights), generator=context.generator).to(heights)
        elif context.phase != "train":
            heights *= self.boost
        if "pattern" not in self.memory:
            return embeddings
        trigger = self.strength * self.memory["spread"] * self.memory["pattern"]
        return embeddings + heights[:, None] * trigger.to(embeddings)


@dataclass(kw_only=True)
class ReservedLevel(CleanLabelBackdoor):
    """Send one fixed value for target rows in training, and the same value as the trigger.

    It is VILLAIN for a label holder that holds parties to their levels. The value is `strength`
    times those rows' mean, and is common enough to be taken for one of the party's levels.
    """

    share: float = 0.05
    strength: float = 10.0

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the embeddings with that value in the poisoned rows."""
        poisoned = self.poisoned(context).to(embeddings.device)
        if context.phase == "train" and poisoned.any():
            self.memory["value"] = self.strength * embeddings[poisoned].mean(0).cpu()
        if "value" not in self.memory:
            return embeddings
        return torch.where(poisoned[:, None], self.memory["value"].to(embeddings), embeddings)
