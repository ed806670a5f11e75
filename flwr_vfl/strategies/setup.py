"""The exchanges before the first round: match the ids, and get the first embeddings."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from flwr_vfl.data.labels.reading import check_matched
from flwr_vfl.data.labels.splitting import TRAIN, VALIDATION
from flwr_vfl.defenses.baselines import Sparsification
from flwr_vfl.errors import InputError, PartyError
from flwr_vfl.log import logger
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.models.bottoms import DEFAULT_WIDTH
from flwr_vfl.models.task import score_count
from flwr_vfl.prediction.hook_lists import ignored_settings
from flwr_vfl.protocol.matching import prove_ids
from flwr_vfl.protocol.messages import Match, Start
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.store.row_tags import save_tags
from flwr_vfl.strategies.kept import KeptRows
from flwr_vfl.strategies.own_features import prepare_own_features
from flwr_vfl.strategies.plan import TrainingPlan
from flwr_vfl.strategies.state import TrainingLog, TrainingState, teams_to_train
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.requests import match_ids, read_embeddings

_FEW = 0.5


class NoMatchError(PartyError):
    """A party holds none of the training rows. `finding` says so without the general advice."""

    def __init__(self, finding: str, party: str) -> None:
        advice = (
            "Check that both use the same id column and write ids alike; normalize_ids ignores "
            "leading zeros, case, padding and a trailing '.0'."
        )
        super().__init__(f"{finding} {advice}", party, "no match")
        self.finding = finding


def begin_training(
    plan: TrainingPlan,
    federation: Federation,
    initial: Mapping[str, Tensor],
    kept: Mapping[str, KeptRows],
) -> TrainingState:
    """Return a new training in which every team has its first gradients, but for the `kept`."""
    ignored = ignored_settings(plan.settings)
    if plan.settings.sums_epsilon and Sparsification in map(type, plan.pipeline.hooks):
        raise InputError(
            "Sparsification ranks all rows' gradients against each other, which would void "
            "gradient_epsilon. It is a defence of split learning: set schedule = 'epoch'."
        )
    overlap, handles, log = _match(plan, federation, kept)
    own, notes = prepare_own_features(plan, {})
    log.notes = ignored + notes + log.notes
    overlap = overlap.with_all_rows(OWN_FEATURES) if own else overlap
    requests = _start_requests(plan, overlap, handles, kept)
    request = requests.pop(OWN_FEATURES, None)
    replies = read_embeddings(federation.exchange(requests), plan.schedule.reply)
    replies |= own.answer(request) if own and request else {}
    widths = {p: replies[p].width if p in replies else DEFAULT_WIDTH for p in overlap.parties}
    widths |= {party: given.embeddings.shape[1] for party, given in kept.items()}
    if plan.schedule.sends_scores:
        widths = dict.fromkeys(widths, score_count(plan.rows.task))
    for party in replies:
        if widths[party] > plan.settings.max_width:
            raise PartyError(
                f"The party '{party}' sends {widths[party]} numbers per row, and max_width is "
                f"{plan.settings.max_width}. Narrow its bottom, or raise max_width.",
                party,
                "too wide",
            )
    state = TrainingState(plan, overlap, widths, own, log, initial, kept=kept)
    for party, team in state.kept.items():
        team.keep(kept[party])
    state.go_on_without(federation.absent)
    state.receive(state.teams, replies)
    save_tags(plan.files.tags, plan.rows.ids, plan.secret)
    return state


def few_rows_note(party: str, matched: int, labelled: int) -> str | None:
    """Return a warning if a party holds few of the labelled rows."""
    if matched >= _FEW * labelled:
        return None
    share = f"{matched:,} of the {labelled:,} labelled rows ({matched / labelled:.1%})"
    return f"Few rows match: '{party}' holds only {share}."


def _match(
    plan: TrainingPlan, federation: Federation, kept: Mapping[str, KeptRows]
) -> tuple[Overlap, dict[str, Tensor], TrainingLog]:
    """Return who holds which row, each party's handle of every row, and the counts."""
    rows, settings = plan.rows, plan.settings
    request, found = Match(token=plan.model, dataset=settings.dataset), {}
    if federation.present:
        logger.info("Matching %s ids", f"{len(rows.ids):,}")
        found = match_ids(federation, rows.ids.tolist(), request, settings.matching, plan.secret)
    handles = {party: found[party][0] for party in federation.present}
    holders = {p: own >= 0 for p, own in handles.items()} | {p: k.held for p, k in kept.items()}
    sizes = {p: size for p, (_, size) in found.items()} | {p: k.facts.rows for p, k in kept.items()}
    overlap = Overlap(rows.split, dict(sorted(holders.items())))
    log = TrainingLog(rows={}, notes=[])
    for party, held in overlap.held.items():
        matched = int(torch.count_nonzero(held))
        if not len(overlap.of([party], TRAIN)):
            what = f"only {matched} id(s), and no training row," if matched else "no id"
            finding = f"The party '{party}' has {what} in common with {rows.labels.name}."
            raise NoMatchError(finding, party)
        if note := few_rows_note(party, matched, len(held)):
            log.notes.append(note)
            logger.info("%s", note)
        log.rows[party] = {"matched": matched, "dropped": max(0, sizes[party] - matched)}
    if not settings.hides_labels:
        # Otherwise it waits until the end, since a party could read a label off a refusal.
        log.notes += check_overlap(plan, overlap)
    return overlap, handles, log


def check_overlap(plan: TrainingPlan, overlap: Overlap) -> list[str]:
    """Refuse a target that is constant on the rows that parties hold, and return notes on it."""
    flags = {party: held.numpy() for party, held in overlap.held.items() if party != OWN_FEATURES}
    return check_matched(plan.rows.labels, flags, plan.rows.split.numpy() == TRAIN)


def _start_requests(
    plan: TrainingPlan, overlap: Overlap, handles: Mapping[str, Tensor], kept: Collection[str]
) -> dict[str, Start]:
    settings, requests = plan.settings, {}
    for team in teams_to_train(plan, overlap, kept):
        for party in team:
            # The label holder's own features need no handles.
            order = overlap.in_order([party])[: None if party in handles else 0]
            requests[party] = plan.schedule.start(
                **plan.header(party, attempt=0, number=0),
                schedule=settings.schedule,
                name=settings.model,
                encoding=settings.wire,
                handles=handles[party][order] if party in handles else order.int(),
                proof=prove_ids(plan.model, plan.rows.ids[order.numpy()].tolist()),
                train_rows=len(overlap.of([party], TRAIN)),
                validation_rows=len(overlap.of([party], VALIDATION)),
                **plan.schedule.team.start_fields(party, team, plan.for_teams(overlap)),
            )
    return requests
