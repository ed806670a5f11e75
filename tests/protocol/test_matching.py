import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_vfl.protocol.matching import answer_query, query_fields, query_size, read_handles
from flwr_vfl.protocol.messages import Match, Matches

IDS = st.lists(st.text('01"\\,é', min_size=1, max_size=3), min_size=1, max_size=12, unique=True)


@pytest.mark.parametrize("matching", ["plain", "private"])
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(asked=IDS, held=IDS)
def test_a_handle_stands_for_the_row_with_that_id(matching, asked, held):
    fields = query_fields(asked, matching, b"label holder")
    request = Match(token="0" * 32, dataset="train", **fields)
    reply, rows = answer_query(request, held, b"party")
    handles = read_handles(reply, len(asked), matching, b"label holder").tolist()
    assert query_size(request) == len(asked)
    assert [held[rows[h]] if h >= 0 else None for h in handles] == [
        id_ if id_ in held else None for id_ in asked
    ]


@pytest.mark.parametrize("matching", ["plain", "private"])
def test_an_answer_to_another_query_is_refused(matching):
    points = torch.zeros(2, 32, dtype=torch.uint8)
    reply = Matches(rows=2, held=torch.ones(2, dtype=torch.bool), reblinded=points, offered=points)
    with pytest.raises(ValueError, match="does not cover the query"):
        read_handles(reply, 3, matching, b"key")
