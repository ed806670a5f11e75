"""What a party refuses, whatever the label holder sends."""

import stat

import pytest
import torch

from flwr_vfl import PartyHook
from flwr_vfl.protocol.envelope import seal
from flwr_vfl.protocol.matching import prove_ids
from flwr_vfl.protocol.messages import Match, Step
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.storage import pack_json
from tests.deployment.caller import IDS, MODEL, TOKEN, Caller


class Failing(PartyHook):
    def on_release(self, embeddings, context):
        raise RuntimeError(f"cannot use the row {context.ids[0]}")


@pytest.fixture
def party(tmp_path, quick):
    return Caller(tmp_path)


def test_a_party_can_allow_only_prediction(party):
    party.ready_to_predict()
    party.configure(allow="predict")
    assert party.predict().embeddings.shape == (20, 16)
    assert party.match() is party.start() is party.step() is party.finish() is Refusal.NOT_ALLOWED


def test_a_party_can_allow_only_training(party):
    party.ready_to_predict()
    party.configure(allow="train")
    assert party.match(purpose="predict") is party.predict() is Refusal.NOT_ALLOWED
    assert party.finish().embeddings.shape == (20, 16)


def test_a_match_serves_only_its_purpose(party):
    party.match(purpose="predict")
    assert party.start() is Refusal.NOT_ALLOWED


def test_a_deployed_party_matches_only_privately_unless_it_says_otherwise(party):
    assert party.match(matching="plain") is Refusal.NEEDS_PRIVATE_MATCHING
    party.configure(private_matching_only=False)
    assert party.match(matching="plain").held.all()


@pytest.mark.parametrize("matching", ["plain", "private"])
def test_a_runs_ids_add_up_to_the_cap_and_a_retry_counts_once(party, matching):
    party.configure(max_ids=15, private_matching_only=False)
    assert party.match(IDS, matching) is Refusal.TOO_MANY_IDS
    assert party.match(IDS[:10], matching).rows == party.match(IDS[:10], matching).rows == 30
    assert party.match(IDS[10:], matching) is Refusal.TOO_MANY_IDS
    assert "20 ids, and max_ids is 15" in party.last_refusal()
    party.run += 1
    assert party.match(IDS[10:], matching).rows == 30


def test_rows_whose_ids_the_label_holder_lacks_are_not_released(party):
    party.ready_to_predict()
    unmatched = sorted(set(range(30)) - set(party.handles.tolist()))
    swapped = party.handles.clone()
    swapped[0] = unmatched[0]
    assert party.predict(handles=swapped) is Refusal.NOT_ALLOWED
    assert party.predict(handles=torch.arange(30, dtype=torch.int32)) is Refusal.NOT_ALLOWED
    assert party.store.read_log("release")[-1]["phase"] != "predict"


@pytest.mark.parametrize("handles", [[0, 0], [-1], [30]])
def test_handles_must_be_distinct_rows(party, handles):
    party.ready_to_predict()
    assert party.predict(handles=torch.tensor(handles, dtype=torch.int32)) is Refusal.MALFORMED


@pytest.mark.parametrize("counts", [(0, 0), (21, 0), (12, 9), (2**31 - 1, 0)])
def test_row_counts_must_fit_the_handles(party, counts):
    party.match()
    assert party.start(train_rows=counts[0], validation_rows=counts[1]) is Refusal.MALFORMED


def test_an_unfinished_model_and_an_unknown_match_predict_nothing(party):
    party.started()
    assert party.predict() is Refusal.UNKNOWN_MODEL
    party.finish()
    assert party.predict() is Refusal.LOST_STATE


def test_a_new_data_set_needs_no_restart(party):
    party.ready_to_predict()
    expected = party.predict().embeddings[:3]
    week = {"token": TOKEN, "purpose": "predict", "dataset": "week-12"}
    assert party.match(IDS[:3], **week) is Refusal.UNKNOWN_DATASET
    party.data.with_name("new.csv").write_text("\n".join(party.data.read_text().split("\n")[:4]))
    party.configure(data={"week-12": "new.csv"})
    assert party.match(IDS[:3], **week).rows == 3
    torch.testing.assert_close(party.predict(proof=prove_ids(TOKEN, IDS[:3])).embeddings, expected)


@pytest.mark.parametrize("name", ["../../outside", "/outside", "..", f"{MODEL}/..", f"{MODEL}\n"])
def test_no_name_in_a_request_reaches_outside_the_store(party, name, tmp_path):
    party.started()
    before = set(tmp_path.rglob("*"))
    replies = [party.match(token=name), party.match(dataset=name), party.predict(token=name)]
    replies += [send(model=name) for send in (party.start, party.step, party.finish, party.predict)]
    assert set(replies) == {Refusal.MALFORMED}
    assert set(tmp_path.rglob("*")) == before


def test_a_data_sets_name_is_never_taken_for_a_file(party):
    assert party.match(dataset="bank.csv") is Refusal.UNKNOWN_DATASET


def test_an_oversized_request_is_refused_before_it_is_decoded(party, monkeypatch):
    party.started()
    party.configure(max_request_mb=0.01)
    monkeypatch.setattr("flwr_vfl.protocol.wire.decode", None)
    assert party.step(gradient=torch.ones(1000, 16)) is Refusal.TOO_LARGE


@pytest.mark.parametrize(
    "query",
    [
        {},
        {"blinded": torch.zeros(3, 32, dtype=torch.uint8)},
        {"blinded": torch.ones(3, 31, dtype=torch.uint8)},
        {"ids": pack_json([1, 2])},
        {"ids": torch.full((100_000,), ord("["), dtype=torch.uint8)},
        {"ids": torch.full((3,), 255, dtype=torch.uint8)},
    ],
)
def test_a_malformed_query_is_refused(party, query):
    party.configure(private_matching_only=False)
    fields = {"token": MODEL, "purpose": "train", "dataset": "train"}
    assert party.send(Match, **fields | query) is Refusal.MALFORMED


def test_another_protocol_version_is_refused_as_such(party):
    content = seal({}, {})
    content["vfl"]["protocol"] = 2
    assert party.send_content(Step, content) is Refusal.PROTOCOL
    assert "speaks protocol version 2" in party.last_refusal()


def test_the_release_limit_counts_versions_and_not_retries(party):
    party.configure(max_versions=2)
    party.started()
    assert party.step(0).width == party.step(0).width == 16
    assert party.step(1) is Refusal.RELEASE_LIMIT


def test_the_detail_of_a_failure_stays_in_the_partys_log(party):
    party.configure(hooks=["tests.clients.test_node:Failing"])
    assert party.started() is Refusal.FAILED
    assert "cannot use the row 00012" in party.last_refusal()
    party.data.write_text("id,x\n1,2\n1,3\n")
    assert party.match() is Refusal.BAD_DATA
    assert "bank.csv" in party.last_refusal()


def test_only_its_owner_can_read_a_store(party):
    party.configure(max_versions=10)
    party.started()
    party.step()
    files = [path for path in party.store.folder.rglob("*") if path.is_file()]
    assert {"secret", "party", "rows", "version-1", "released"} <= {path.stem for path in files}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(party.store.folder.stat().st_mode) == 0o700
