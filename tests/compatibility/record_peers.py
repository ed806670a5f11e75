"""Write ``peers.zip``: the messages between the first release's label holder and its parties.

It reads ``stores.zip``, and is run as `record_stores.py` is.
"""

import json
import shutil
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from flwr_vfl import storage
from flwr_vfl.protocol.matching import answer_query, query_fields
from flwr_vfl.protocol.messages import Match
from flwr_vfl.protocol.wire import pack
from tests.compatibility.peers import IDS, KEYS, RUNS, deployed_party, label_holder, to_json

_HERE = Path(__file__).parent


def record_run(run, stores, folder):
    """Return, for each party, the type, request and reply of every exchange."""

    def recording(name):
        party = deployed_party(run, name, stores, folder)

        def answer(message):
            reply, kind = party(message), message.metadata.message_type
            exchanges[name].append([kind, to_json(message.content), to_json(reply.content)])
            return reply

        return answer

    exchanges = {name: [] for name in RUNS[run]}
    label_holder(run, [recording(name) for name in exchanges], stores, folder)
    return exchanges


def record_private_match():
    query = query_fields(IDS["label holder"], "private", KEYS["label holder"])
    request = Match(token="ab" * 16, purpose="train", dataset="train", **query)
    reply, rows = answer_query(request, IDS["party"], KEYS["party"])
    return [to_json(pack(request)), to_json(pack(reply)), rows.tolist()]


if __name__ == "__main__":
    assert storage.FORMAT_VERSION == 1, "This is not the first release."
    with tempfile.TemporaryDirectory() as scratch:
        shutil.unpack_archive(_HERE / "stores.zip", stores := Path(scratch, "stores"))
        recorded = {run: record_run(run, stores, Path(scratch, run)) for run in RUNS}
    with ZipFile(_HERE / "peers.zip", "w", ZIP_DEFLATED) as archive:
        archive.writestr("peers.json", json.dumps(recorded | {"private": record_private_match()}))
