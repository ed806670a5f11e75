from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from flwr_vfl.simulation.runtimes.local import LocalGrid


def test_a_message_belongs_to_its_grid_and_not_to_an_earlier_run_of_the_process():
    app, seen = ClientApp(), []

    @app.query()
    def answer(message, context):
        seen.append(message.metadata.run_id)
        return Message(RecordDict(), reply_to=message)

    grid = LocalGrid(app, 1)
    message = grid.create_message(RecordDict(), "query", *grid.get_node_ids(), "")
    vars(message.metadata)["_run_id"] = 7
    grid.send_and_receive([message])
    assert seen == [0]
