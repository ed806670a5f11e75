"""Match ids with the parties, and read their replies."""

from collections.abc import Mapping, Sequence

from flwr.app import Message
from torch import Tensor

from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.matching import query_fields, read_handles
from flwr_vfl.protocol.messages import Embeddings, Match, Matches, Matching
from flwr_vfl.protocol.wire import unpack
from flwr_vfl.randomness import derive_key
from flwr_vfl.transport.federation import Federation


def match_ids(
    federation: Federation, ids: Sequence[str], request: Match, matching: Matching, secret: bytes
) -> dict[str, tuple[Tensor, int]]:
    """Return for each party its handle of every id, or -1, and how many rows it has in all."""
    key = derive_key(secret, "matching", request.token)
    request = request.model_copy(update=query_fields(ids, matching, key))
    found = {}
    for party, message in federation.exchange(dict.fromkeys(federation.present, request)).items():
        try:
            reply = unpack(Matches, message.content)
            found[party] = read_handles(reply, len(ids), matching, key), reply.rows
        except ValueError as error:
            raise invalid_answer(party) from error
    return found


def invalid_answer(party: str) -> PartyError:
    """Return the error for a party whose answer to a query of ids makes no sense."""
    return PartyError(
        f"The party '{party}' sent an invalid answer to the id matching. Run the same flwr_vfl on "
        "both sides.",
        party,
        "MALFORMED",
    )


def read_embeddings(
    replies: Mapping[str, Message], kind: type[Embeddings]
) -> dict[str, Embeddings]:
    """Return the replies that are well formed."""
    valid = {}
    for party, message in replies.items():
        try:
            valid[party] = unpack(kind, message.content)
        except ValueError:
            continue
    return valid
