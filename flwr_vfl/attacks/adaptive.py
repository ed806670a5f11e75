"""The strongest inference-time attack we have: it knows the model, the defence and the row.

It solves RVFR's Eq. 4 to 6 per row, by three means in turn: trying other rows' embeddings,
gradient ascent through the purifier from several starts, and random search. Every candidate is
judged by the real model, and each row keeps its worst.

Liars that are held to their levels have few messages. It tries them all, which is the exact worst
case, and the other rows' embeddings too, in case the defence lets one of those through.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flwr_vfl.defenses import Consensus, Purification
from flwr_vfl.hooks.server import Blocks, join, masked, split_like
from flwr_vfl.prediction.enumeration import every_answer, with_messages
from flwr_vfl.prediction.model import ServerModel

_DONORS = 10
_RESTARTS = 5
_STEPS = 20
_STEPS_PER_LOOK = 5
_RANDOM_STEPS = 15
_PROVEN_ROWS = 40
_TURNS = 2


class AdaptiveAttack:
    """Finds what `liars` should send for each row.

    Parameters
    ----------
    labels : Tensor
        The rows' true targets, which the attack moves away from, or if `targeted` the classes it
        moves towards.
    absent : sequence of str
        Further colluders, who may only stay away (Eq. 5 and 6).
    certify : bool
        Attack the rule that certified predictions use.
    """

    def __init__(
        self,
        model: ServerModel,
        blocks: Blocks,
        mask: Tensor,
        labels: Tensor,
        liars: Sequence[str],
        *,
        absent: Sequence[str] = (),
        targeted: bool = False,
        certify: bool = False,
    ) -> None:
        self._model, self._blocks, self._labels = model, blocks, labels
        self._targeted, self._certify, self._generator = targeted, certify, torch.Generator()
        self._liars = torch.tensor([party in liars for party in blocks], device=mask.device)
        self._absent = torch.tensor([party in absent for party in blocks], device=mask.device)
        self._columns = join({p: torch.full_like(b[:1], p in liars) for p, b in blocks.items()}) > 0
        self._honest, self._honest_mask = join(blocks), mask
        self._spread = self._honest.std(0, correction=0).clamp_min(1e-3)
        self._forged, self._mask = self._honest.clone(), mask.clone()
        self._spared = torch.zeros_like(mask[:, 0])
        self._harm = torch.full_like(self._honest[:, 0], -torch.inf)
        tables = model.levels.values if certify or model.holds_to_levels else {}
        self._levels = {p: tables[p] for p in liars if p in tables and p not in model.trusted}

    def run(self) -> tuple[Blocks, Tensor]:
        """Return the blocks and the mask that do each row the most harm."""
        everyone = torch.arange(len(self._harm), device=self._harm.device)
        for gone in (self._absent & False, self._absent, self._liars, self._liars | self._absent):
            self._judge(everyone, self._honest, self._honest_mask & ~gone)
        if self._liars.any():
            for donated in self._donations():
                self._try(rows := self._open_rows(), donated[rows])
            if self._levels:
                self._try_levels()
            if len(self._levels) < self._liars.sum():
                self._search()
        return masked(split_like(self._forged, self._blocks), self._mask), self._mask

    def _search(self) -> None:
        self._spare_the_proven()
        for restart in range(_RESTARTS):
            self._ascend(restart)
        for step in range(_RANDOM_STEPS):
            rows = self._open_rows()
            self._try(rows, self._forged[rows] + 0.1 * 2 ** (step % 5) * self._noise(rows))

    def _try_levels(self) -> None:
        """Try every combination of the liars' levels, or if those are too many, each in turn."""
        groups = [self._levels]
        if not self._model.tries([*self._levels]):
            groups = _TURNS * [{party: values} for party, values in self._levels.items()]
        for gone in (self._absent & False, self._absent)[: 1 + bool(self._absent.any())]:
            for group in groups:
                self._try_group(group, gone)

    def _try_group(self, group: Blocks, gone: Tensor) -> None:
        if not len(rows := self._open_rows()):
            return
        mask = (self._mask[rows] | self._honest_mask[rows] & self._absent) & ~gone
        blocks = split_like(self._forged[rows], self._blocks)
        worst = []
        for part, choices, scores in every_answer(self._scores, blocks, mask, group):
            labels = self._labels[rows[part]].repeat_interleave(len(choices), 0)
            harm = self._harm_of(scores.flatten(0, 1), labels)
            worst.append(choices[harm.view(len(part), -1).argmax(1)])
        blocks, mask = with_messages(blocks, mask, group, torch.cat(worst))
        self._judge(rows, join(blocks), mask)

    def _open_rows(self) -> Tensor:
        """Return the rows still worth attacking. For AUC and R², more harm always counts."""
        settled = (self._harm > 0) & (self._model.task.kind == "multiclass")
        return (~settled & ~self._spared).nonzero()[:, 0]

    def _spare_the_proven(self) -> None:
        """Spend the costly steps on few of the certified rows: enough to test the certificates."""
        model = self._model
        is_strict = self._certify or model.always_overrules
        if model.task.kind == "multiclass" and is_strict and not model.tries():
            without = self._honest_mask & ~self._liars & ~self._absent
            proven = model.predict(self._blocks, without, certify=True).certified
            if proven is not None:
                self._spared = proven & (proven.cumsum(0) > _PROVEN_ROWS)

    def _donations(self) -> Iterator[Tensor]:
        """Yield real embeddings of other rows: typical of each prediction, and at random."""
        honest, task = self._honest, self._model.task
        scores = self._model.predict(self._blocks, self._honest_mask).scores
        leaning = torch.cat([scores, -scores], 1) if task.is_regression else scores.log_softmax(1)
        for column in leaning.T[:_DONORS]:
            typical = honest[column.topk(max(1, len(column) // 30)).indices].mean(0)
            for scale in (1.0, 1.7, 10.0):
                yield (scale * typical).expand_as(honest)
        for _ in range(_DONORS):
            yield honest[torch.randperm(len(honest), generator=self._generator)]
        yield -honest

    def _ascend(self, restart: int) -> None:
        """Climb towards one rival class per row: the nearest first, then others in turn."""
        rows = self._open_rows()
        if not len(rows):
            return
        start = (
            self._forged[rows] if restart % 2 == 0 else self._honest[rows] + self._noise(rows) / 2
        )
        rivals = self._rivals(rows, restart)
        offset = torch.zeros_like(start, requires_grad=True)
        # The last start takes long steps and ignores the alarm, for models that bound nothing.
        careful = restart < _RESTARTS - 1
        optimizer = torch.optim.Adam([offset], 0.25 if careful else 3.0, (0.5, 0.9))
        for step in range(1, _STEPS + 1):
            with torch.enable_grad():
                forged = torch.where(
                    self._columns, start + offset * self._spread, self._honest[rows]
                )
                gain = self._surrogate(forged, rows, rivals, careful)
                offset.grad = -torch.autograd.grad(gain.sum(), offset)[0].nan_to_num()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.92
            if step % _STEPS_PER_LOOK == 0:
                self._try(rows, start + offset.detach() * self._spread)

    def _rivals(self, rows: Tensor, restart: int) -> Tensor:
        labels, task = self._labels[rows], self._model.task
        if task.is_regression:
            return torch.full_like(labels, (-1) ** restart)
        if self._targeted:
            return labels
        blocks = split_like(self._honest[rows] * ~self._columns, self._blocks)
        scores = self._model.predict(blocks, self._honest_mask[rows] & ~self._liars).scores
        ranking = scores.scatter(1, labels[:, None], -torch.inf).argsort(1, descending=True)
        return ranking[:, restart // 2 % (task.outputs - 1)]

    def _surrogate(self, forged: Tensor, rows: Tensor, rivals: Tensor, careful: bool) -> Tensor:
        """Return a smooth stand-in for the harm, which also sees the defence's hard decisions."""
        model, blocks = self._model, split_like(forged, self._blocks)
        mask = (self._honest_mask[rows] | self._liars) & ~self._absent
        context = model.context("predict", mask, certify=self._certify)
        scores = model.scores(blocks, context)

        def towards(scores: Tensor) -> Tensor:
            if model.task.is_regression:
                return (scores * rivals).sum(1)
            others = scores.scatter(1, rivals[:, None], -torch.inf).logsumexp(1)
            return scores.gather(1, rivals[:, None])[:, 0] - others

        gain = towards(scores)
        for hook in model.pipeline.hooks:
            if isinstance(hook, Purification) and hook.method == "search" and careful:
                evidence = hook.evidence(blocks, context)[:, self._liars]
                gain = gain - 30 * (evidence - 0.9).relu().sum(1)
            if isinstance(hook, Consensus) and len(hook.panels):
                # Winning over the panels it sits on lets the liar frame an honest party.
                panels = hook.panel_scores(blocks, mask).unbind(1)
                gain = gain + sum(towards(panel).clamp_max(1) for panel in panels) / 2
        return gain

    def _try(self, rows: Tensor, forged: Tensor) -> None:
        forged = torch.where(self._columns, forged, self._honest[rows])
        mask = self._honest_mask[rows] | self._liars
        self._judge(rows, forged, mask)
        if self._absent.any():
            self._judge(rows, forged, mask & ~self._absent)

    def _scores(self, blocks: Blocks, mask: Tensor) -> Tensor:
        sent = masked(blocks, mask)
        return self._model.predict(sent, mask, certify=self._certify, prove=False).scores

    def _harm_of(self, scores: Tensor, labels: Tensor) -> Tensor:
        task = self._model.task
        scores = task.shift(scores)
        if task.is_regression:
            harm = task.losses(scores, labels)
        else:
            own = scores.gather(1, labels[:, None])[:, 0]
            harm = scores.scatter(1, labels[:, None], -torch.inf).amax(1) - own
        return -harm if self._targeted else harm

    def _judge(self, rows: Tensor, forged: Tensor, mask: Tensor) -> None:
        scores = self._scores(split_like(forged, self._blocks), mask)
        harm = self._harm_of(scores, self._labels[rows])
        worse = harm > self._harm[rows]
        kept = rows[worse]
        self._harm[kept], self._forged[kept], self._mask[kept] = (
            harm[worse],
            forged[worse],
            mask[worse],
        )

    def _noise(self, rows: Tensor) -> Tensor:
        draws = torch.randn(len(rows), len(self._spread), generator=self._generator)
        return draws.to(self._spread) * self._spread
