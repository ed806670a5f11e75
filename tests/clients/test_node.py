"""What a party refuses, whatever the label holder sends."""

import stat

import pytest
import torch

from flwr_vfl import PartyHook
from flwr_vfl.protocol.envelope import seal
from flwr_vfl.protocol.messages import Match, Step
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.store.storage import pack_json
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
    assert party.predict().shape == (20, 16)
    assert party.match() is party.start() is party.step() is party.finish() is Refusal.NOT_ALLOWED


def test_a_party_can_allow_only_training(party):
    party.ready_to_predict()
    party.configure(allow="train")
    assert party.predict() is Refusal.NOT_ALLOWED
    assert party.finish().embeddings.shape == (20, 16)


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
    party.match()
    unmatched = sorted(set(range(30)) - set(party.handles.tolist()))
    swapped = party.handles.clone()
    swapped[0] = unmatched[0]
    assert party.start(handles=swapped) is Refusal.NOT_ALLOWED
    assert party.start(handles=torch.arange(30, dtype=torch.int32)) is Refusal.NOT_ALLOWED
    assert not party.store.read_log("release")


@pytest.mark.parametrize("handles", [[0, 0], [-1], [30]])
def test_handles_must_be_distinct_rows(party, handles):
    party.match()
    rows = {"train_rows": 1, "validation_rows": 0}
    assert (
        party.start(handles=torch.tensor(handles, dtype=torch.int32), **rows) is Refusal.MALFORMED
    )


@pytest.mark.parametrize("counts", [(0, 0), (21, 0), (12, 9), (2**31 - 1, 0)])
def test_row_counts_must_fit_the_handles(party, counts):
    party.match()
    assert party.start(train_rows=counts[0], validation_rows=counts[1]) is Refusal.MALFORMED


def test_an_unfinished_model_predicts_nothing(party):
    party.started()
    assert party.predict() is Refusal.UNKNOWN_MODEL


def test_a_new_data_set_needs_no_restart(party):
    party.ready_to_predict()
    expected = party.predict()[:3]
    assert party.predict(IDS[:3], dataset="week-12") is Refusal.UNKNOWN_DATASET
    party.data.with_name("new.csv").write_text("\n".join(party.data.read_text().split("\n")[:4]))
    party.configure(data={"week-12": "new.csv"})
    torch.testing.assert_close(party.predict(IDS[:3], dataset="week-12"), expected)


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
    fields = {"token": MODEL, "dataset": "train"}
    assert party.send(Match, **fields | query) is Refusal.MALFORMED


def test_another_protocol_version_is_refused_as_such(party):
    content = seal({}, {})
    content["vfl"]["protocol"] = 1
    assert party.send_content(Step, content) is Refusal.PROTOCOL
    assert "speaks protocol version 1, not 2. It must upgrade" in party.last_refusal()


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


@pytest.mark.parametrize("name", ["../../x", "a\x1b[2J", "a\n", "x" * 65, "", 7, ["a"]])
def test_a_party_takes_only_a_name_that_a_model_can_have(party, name):
    party.match()
    assert party.start(name=name) is Refusal.MALFORMED


def test_a_step_of_another_schedule_is_refused(party):
    party.started()
    batch = {"batch": torch.zeros(1, dtype=torch.int32), "ends_epoch": True}
    assert party.step(schedule="batch", **batch) is party.step(schedule="x") is Refusal.MALFORMED


@pytest.mark.parametrize("limit", ["max_ids", "max_ids_per_day"])
def test_no_request_releases_more_rows_of_a_finished_model_than_the_limit(party, limit):
    party.ready_to_predict()
    party.configure(**{limit: 1})
    party.run += 1
    assert party.predict(IDS[:5]) is party.match(IDS[:5], token=TOKEN) is Refusal.TOO_MANY_IDS
