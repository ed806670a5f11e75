"""Turn the frozen parties' embeddings into a model, its metrics and its files."""

import copy
from collections.abc import Mapping
from typing import Any

import pandas as pd

from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.labels.splitting import PARTS, TRAIN, periods
from flwr_vfl.data.writing import csv_bytes
from flwr_vfl.defenses.level_tables import LevelTables
from flwr_vfl.errors import PartyError
from flwr_vfl.evaluation.diagnostics import describe_checks
from flwr_vfl.evaluation.summary import score_model
from flwr_vfl.hooks.server import HookContext
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.monitoring.references import save_references
from flwr_vfl.prediction.drift import own_references, references_from_sample
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import Manifest, ServerModel
from flwr_vfl.prediction.stand_ins import StandIns
from flwr_vfl.protocol.messages import Embeddings
from flwr_vfl.randomness import derive_generator, derive_key
from flwr_vfl.schedules.team import HeadTeam
from flwr_vfl.store import storage
from flwr_vfl.strategies.frozen import fit_final
from flwr_vfl.strategies.state import TrainingState


def finalize(
    state: TrainingState, replies: Mapping[str, Embeddings], levels: LevelTables | None = None
) -> tuple[ServerModel, dict[str, Any]]:
    """Fit the final model on the replies to ``Finish``, and return it with its metrics.

    `levels` are those of the parties that an earlier model trained.
    """
    plan, rows = state.plan, state.plan.rows
    data = _gather(state, replies)
    parties, key = list(data.blocks), derive_key(plan.secret, "frozen")
    is_whole, team = parties == state.overlap.parties, state.teams[0]
    head, is_fitted = state.head if is_whole else state.fresh_head(parties), False
    # The head that trained the parties is the model only if it saw what the model will see.
    saw_the_same = not plan.pipeline.changes_features and plan.settings.label_epsilon is None
    # It was trained on squared errors, which serve an amount only if that is never 0.
    has_zeros = len(rows.links) > 1 and 0 in rows.labels.values[rows.split.numpy() == TRAIN]
    is_suited = not (rows.links[0].is_log or has_zeros)
    if isinstance(team, HeadTeam) and team.head is head.module and saw_the_same and is_suited:
        head, is_fitted = copy.deepcopy(head), True
        head.module.load_state_dict(team.best_weights)
    head.links = rows.links
    manifest = Manifest(
        model=plan.model,
        digest=plan.digest,
        parties=parties,
        widths=[state.validator.widths[party] for party in parties],
        weights={party: replies[party].weights for party in parties if party != OWN_FEATURES},
        target=rows.labels.target.state(),
        settings=plan.settings.stored(),
        preprocessing=state.own.preprocessing if state.own else None,
        hooks=plan.pipeline.names,
        levels={party: count for party in parties if (count := replies[party].levels)},
    )
    train = data.part(TRAIN)
    baseline = rows.task.baseline(train.targets, train.weights).to(state.validator.like)
    tensors = {"baseline": baseline, "scale": rows.scale}
    tensors |= storage.nest(
        "own", state.own.schedule.model.learner.module.state_dict() if state.own else {}
    )
    model = ServerModel(manifest, plan.settings, rows.task, head, plan.pipeline, tensors)
    model.levels = levels or model.levels
    context = fit_final(model, data, key, refit=not is_fitted)
    data.save_sample(plan.folder, derive_generator(key, "sample"))
    _write_suspects(state, context)
    scores, warnings, evaluation = score_model(model, data, key)
    evaluation.add_groups(rows.labels, plan.settings.columns)
    evaluation.save(plan.folder)
    context.notes += warnings
    if rows.task.is_regression:
        scores["loss"] = head.link.loss
    metrics, stand_ins = _metrics(state, data, context, scores), StandIns(model, plan.folder)
    for party in parties:
        metrics["parties"][party] |= describe_checks(party, context, party in manifest.levels)
    for party in manifest.weights:
        metrics["parties"][party] |= stand_ins.of_party(party)
    return model, metrics


def _gather(state: TrainingState, replies: Mapping[str, Embeddings]) -> Embedded:
    """Return the final embeddings of the parties that sent any usable training row."""
    rows, overlap, validator = state.plan.rows, state.overlap, state.validator
    parties = [party for party in state.overlap.parties if party not in state.log.absent]
    while set(parties) - {OWN_FEATURES}:
        order = overlap.in_order(parties)
        sent = {party: reply.embeddings for party, reply in replies.items()}
        before = validator.invalid.copy()
        blocks, mask = validator.place(sent, parties, overlap.holders(parties, order))
        aligned = (
            tensor.to(mask.device) for tensor in (rows.targets[order], rows.split[order], order)
        )
        data = Embedded(blocks, mask, *aligned)
        if rows.weights is not None:
            data.weights = rows.weights[order].to(mask.device)
            data = data[data.weights > 0]
        usable = dict(zip(parties, data.part(TRAIN).mask.any(0).tolist(), strict=True))
        if all(usable.values()):
            return data
        parties = [party for party in parties if usable[party]]
        for party in parties:
            validator.invalid[party] = before[party]
    raise PartyError("No party sent usable embeddings: they were NaN, huge or wrongly shaped.")


def _write_suspects(state: TrainingState, context: HookContext) -> None:
    row, column = context.suspects.nonzero().T.cpu()
    found = {
        "id": state.plan.rows.labels.written_ids[context.rows.cpu()[row].numpy()],
        "party": [context.parties[index] for index in column.tolist()],
    }
    storage.write_bytes(state.plan.files.suspects, csv_bytes(pd.DataFrame(found)))


def _metrics(
    state: TrainingState,
    data: Embedded,
    context: HookContext,
    scores: dict[str, Any],
) -> dict[str, Any]:
    plan, rows = state.plan, state.plan.rows
    notes = [*rows.labels.notes, *state.log.notes]
    notes += [
        f"The model was trained without '{party}': {why}" for party, why in state.log.absent.items()
    ]
    flagged = dict(zip(data.blocks, context.suspects.sum(0).tolist(), strict=True))
    parties = {}
    for team in state.teams:
        for party in team.parties:
            invalid = state.validator.invalid[party]
            parties[party] = {
                **state.log.rows.get(party, {"matched": len(rows.ids), "dropped": 0}),
                **scores["parties"].get(party, {}),
                "in_model": party in data.blocks,
                "rounds": team.progress.epoch,
                "flagged_in_training": flagged.get(party, 0),
                "invalid_embeddings": invalid,
            }
            if invalid:
                notes.append(
                    f"'{party}' sent {invalid:,} embeddings that were NaN, infinite, huge or "
                    "wrongly shaped. They counted as missing."
                )
    notes += context.notes
    if not plan.settings.hides_labels:
        notes.append(
            "Parties can infer the training labels from their gradients, which went in the clear. "
            "One-shot with gradient_epsilon prevents that, and label_epsilon limits it."
        )
    if plan.settings.sums_epsilon and plan.pipeline.changes_gradients:
        notes.append(
            "A hook changes the gradient. gradient_epsilon holds only if what it makes of each "
            "row depends on no other row."
        )
    if plan.settings.label_epsilon is not None and rows.weights is not None:
        notes.append(
            "Under label_epsilon the parties train without the weights, which could give labels "
            "away. The final head and the scores use them."
        )
    shares = {"validation": plan.settings.validation_share, "test": plan.settings.test_share}
    for name, share in shares.items():
        if share and rows.labels.split is None and not len(data.part(PARTS[name])):
            notes.append(f"The table is so small that no row fell among the {name} rows.")
    dates = rows.labels.real_dates
    return {
        "task": rows.task.kind,
        "defense": plan.settings.defense,
        "hooks": plan.pipeline.names,
        "label_epsilon": plan.settings.label_epsilon,
        "rows": len(data),
        "split": {name: int((data.split == part).sum()) for name, part in PARTS.items()},
        "periods": None if dates is None else periods(dates, rows.split.numpy()),
        "weight": plan.settings.weight,
        "rows_held_by_nobody": int(rows.labels.counted.sum()) - len(data),
        "unlabelled_rows": rows.labels.unlabelled,
        **scores,
        "parties": parties,
        "history": state.log.history,
        "findings": context.findings,
        "notes": list(dict.fromkeys(notes)),
    }


def write_references(state: TrainingState) -> None:
    """Store the references of a training whose sample and metrics are written."""
    is_out_of_fold = state.plan.schedule.sends_scores
    references = references_from_sample(state.plan.folder, is_out_of_fold)
    if state.own:
        rows, names = state.own.schedule.rows, state.own.preprocessing
        inputs = rows.inputs[: rows.train_rows].cpu().numpy()
        job = state.plan.rows
        weights = None if job.weights is None else job.weights[job.split == TRAIN].numpy()
        references |= own_references(inputs, Preprocessor.from_state(names).feature_names, weights)
    save_references(state.plan.files.reference, references)
