"""The exchanges before the first round: match the ids, and get the first embeddings."""

from collections.abc import Mapping

import torch
from torch import Tensor

from flwr_vfl.data.labels.reading import check_matched
from flwr_vfl.data.labels.splitting import TRAIN
from flwr_vfl.errors import PartyError
from flwr_vfl.log import logger
from flwr_vfl.protocol.matching import prove_ids
from flwr_vfl.protocol.messages import Match
from flwr_vfl.strategies.session import Session
from flwr_vfl.strategies.settings import OWN_FEATURES
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.requests import match_ids, read_embeddings

NO_MATCH = "no match"
_FEW = 0.5


def open_training(session: Session, federation: Federation, initial: Mapping[str, Tensor]) -> None:
    """Bring a new `session` to the point where every team has its first gradients."""
    proofs = _match(session, federation)
    session.form_teams()
    requests = session.start_requests(proofs)
    own = requests.pop(OWN_FEATURES, None)
    replies = read_embeddings(federation.exchange(requests))
    if session.own and own:
        replies[OWN_FEATURES] = session.own.answer(own)
    most = session.room.settings.max_width
    for party, reply in replies.items():
        if reply.width > most:
            raise PartyError(
                f"The party '{party}' sends {reply.width} numbers per row, and max_width is "
                f"{most}. Narrow its bottom, or raise max_width.",
                party,
                "too wide",
            )
    session.build_heads({party: reply.width for party, reply in replies.items()}, initial)
    for team in session.teams:
        for party in federation.absent:
            team.lose(party)
    session.receive(session.teams, replies)


def few_rows_note(party: str, matched: int, labelled: int) -> str | None:
    """Return a warning if a party holds few of the labelled rows."""
    if matched >= _FEW * labelled:
        return None
    share = f"{matched:,} of the {labelled:,} labelled rows ({matched / labelled:.1%})"
    return f"Few rows match: '{party}' holds only {share}."


def _match(session: Session, federation: Federation) -> dict[str, tuple[Tensor, str]]:
    rows, settings = session.room.rows, session.room.settings
    logger.info("Matching %s ids", f"{len(rows.ids):,}")
    request = Match(token=session.model, purpose="train", dataset=settings.dataset)
    found = match_ids(
        federation, rows.ids.tolist(), request, settings.matching, session.room.secret
    )
    proofs, session.facts["rows"], session.facts["notes"] = {}, {}, []
    for party in federation.present:
        handles, total = found[party]
        rows.held[party] = handles >= 0
        matched = int(torch.count_nonzero(rows.held[party]))
        if not len(rows.of([party], TRAIN)):
            what = f"only {matched} id(s), and no training row," if matched else "no id"
            raise PartyError(
                f"The party '{party}' has {what} in common with {rows.labels.name}. Check that "
                "both use the same id column and write ids alike; normalize_ids ignores leading "
                "zeros, case, padding and a trailing '.0'.",
                party,
                NO_MATCH,
            )
        if note := few_rows_note(party, matched, len(handles)):
            session.facts["notes"].append(note)
            logger.info("%s", note)
        session.facts["rows"][party] = {"matched": matched, "dropped": max(0, total - matched)}
        order = rows.in_order([party])
        proofs[party] = handles[order], prove_ids(session.model, rows.ids[order.numpy()].tolist())
    held = {party: flags.numpy() for party, flags in rows.held.items()}
    session.facts["notes"] += check_matched(rows.labels, held, rows.split.numpy() == TRAIN)
    return proofs
