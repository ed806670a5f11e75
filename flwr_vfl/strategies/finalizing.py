"""Turn the frozen parties' embeddings into a model, its metrics and its files."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from flwr_vfl import storage
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.data.writing import csv_bytes
from flwr_vfl.errors import PartyError
from flwr_vfl.hooks.server import HookContext
from flwr_vfl.protocol.messages import Embeddings
from flwr_vfl.randomness import derive_generator, derive_key
from flwr_vfl.strategies.diagnostics import describe_checks
from flwr_vfl.strategies.frozen import Embedded, fit_final
from flwr_vfl.strategies.model import Manifest, ServerModel
from flwr_vfl.strategies.session import Session
from flwr_vfl.strategies.settings import OWN_FEATURES
from flwr_vfl.strategies.summary import score_model


def close_training(
    session: Session, replies: Mapping[str, Embeddings], absent: Mapping[str, str]
) -> tuple[ServerModel, dict[str, Any]]:
    """Fit the final model on the replies to ``Finish``, and return it with its metrics."""
    room, rows = session.room, session.room.rows
    data = _gather(session, replies, absent)
    parties, key = list(data.blocks), derive_key(room.secret, "frozen")
    whole, team = parties == session.parties, session.teams[0]
    # The head that trained the parties is the model only if it saw what the model will see.
    keep = whole and len(session.teams) == 1 and not room.pipeline.changes_features
    keep = keep and room.settings.label_epsilon is None
    head = team.best_head() if keep else session.head if whole else session.fresh_head(parties)
    manifest = Manifest(
        model=session.model,
        digest=session.digest,
        parties=parties,
        widths=[room.screen.widths[party] for party in parties],
        weights={party: replies[party].weights for party in parties if party != OWN_FEATURES},
        target=rows.labels.target.state(),
        settings=room.settings.stored(),
        preprocessing=session.preprocessing,
    )
    baseline = rows.task.baseline(data.part(TRAIN).targets).to(room.screen.like)
    tensors = {"baseline": baseline, "scale": rows.scale}
    tensors |= storage.nest("own", session.own.bottom.state_dict() if session.own else {})
    model = ServerModel(manifest, room.settings, rows.task, head, room.pipeline, tensors)
    context = fit_final(model, data, key, refit=not keep)
    data.save_sample(session.folder, derive_generator(key, "sample"))
    _write_suspects(session, context)
    scores, warnings = score_model(model, data, key)
    context.notes += warnings
    return model, _metrics(session, data, context, scores, absent)


def _gather(
    session: Session, replies: Mapping[str, Embeddings], absent: Mapping[str, str]
) -> Embedded:
    """Return the final embeddings of the parties that sent any usable training row."""
    rows, screen = session.room.rows, session.room.screen
    parties = [party for party in session.parties if party not in absent]
    while set(parties) - {OWN_FEATURES}:
        order = rows.in_order(parties)
        sent = {party: reply.embeddings for party, reply in replies.items()}
        before = screen.invalid.copy()
        blocks, mask = screen.place(sent, parties, rows.holders(parties, order))
        aligned = (
            tensor.to(mask.device) for tensor in (rows.targets[order], rows.split[order], order)
        )
        data = Embedded(blocks, mask, *aligned)
        usable = dict(zip(parties, data.part(TRAIN).mask.any(0).tolist(), strict=True))
        if all(usable.values()):
            return data
        parties = [party for party in parties if usable[party]]
        for party in parties:
            screen.invalid[party] = before[party]
    raise PartyError("No party sent usable embeddings: they were NaN, huge or wrongly shaped.")


def _write_suspects(session: Session, context: HookContext) -> None:
    row, column = context.suspects.nonzero().T.cpu()
    found = {
        "id": session.room.rows.labels.written_ids[context.rows.cpu()[row].numpy()],
        "party": [context.parties[index] for index in column.tolist()],
    }
    storage.write_bytes(session.folder / "suspects.csv", csv_bytes(pd.DataFrame(found)))


def _metrics(
    session: Session,
    data: Embedded,
    context: HookContext,
    scores: dict[str, Any],
    absent: Mapping[str, str],
) -> dict[str, Any]:
    room, rows = session.room, session.room.rows
    notes = [*rows.labels.notes, *session.notes, *session.facts["notes"]]
    notes += [f"The model was trained without '{party}': {why}" for party, why in absent.items()]
    flagged = dict(zip(data.blocks, context.suspects.sum(0).tolist(), strict=True))
    parties = {}
    for team in session.teams:
        for party in team.parties:
            invalid = room.screen.invalid[party]
            parties[party] = {
                **session.facts["rows"].get(party, {"matched": len(rows.ids), "dropped": 0}),
                **scores["parties"].get(party, {}),
                "in_model": party in data.blocks,
                "rounds": team.progress.epoch,
                "flagged_in_training": flagged.get(party, 0),
                "invalid_embeddings": invalid,
                **(describe_checks(party, context) if party in data.blocks else {}),
            }
            if invalid:
                notes.append(
                    f"'{party}' sent {invalid:,} embeddings that were NaN, infinite, huge or "
                    "wrongly shaped. They counted as missing."
                )
    notes += context.notes
    if room.settings.label_epsilon is None:
        cure = "" if rows.task.is_regression else " Set label_epsilon to limit that."
        notes.append(f"Parties can infer the training labels from their gradients.{cure}")
    parts = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
    return {
        "task": rows.task.kind,
        "defense": room.settings.defense,
        "label_epsilon": room.settings.label_epsilon,
        "rows": len(data),
        "split": {name: int((data.split == part).sum()) for name, part in parts.items()},
        "rows_held_by_nobody": len(rows.ids) - len(data),
        "unlabelled_rows": rows.labels.unlabelled,
        **scores,
        "parties": parties,
        "findings": context.findings,
        "notes": list(dict.fromkeys(notes)),
    }
