import threading

import pytest

from flwr_vfl.transport.polling import ReplyPoller


class Grid:
    """The upload of the reply to 'stuck' has broken off."""

    def __init__(self):
        self.upload, self.pulls = threading.Event(), []

    def pull_messages(self, ids):
        self.pulls += ids
        if "stuck" in ids:
            self.upload.wait()
        if "broken" in ids:
            raise ConnectionError
        return [f"reply to {id_}" for id_ in ids]


def test_a_reply_that_hangs_holds_up_no_other_and_still_arrives():
    inbox = ReplyPoller(grid := Grid())
    assert inbox.pull(["stuck", "fine"]) == ["reply to fine"]
    assert (inbox.pull(["stuck"]), inbox.is_arriving("stuck")) == ([], True)
    grid.upload.set()
    while not (replies := inbox.pull(["stuck"])):
        pass
    assert (replies, grid.pulls.count("stuck")) == (["reply to stuck"], 1)


def test_a_grids_error_reaches_the_caller():
    with pytest.raises(ConnectionError):
        ReplyPoller(Grid()).pull(["broken"])
