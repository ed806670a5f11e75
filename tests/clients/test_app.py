import subprocess
import sys

import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from flwr_vfl import party_app
from flwr_vfl.protocol.messages import Hello
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address
from tests.deployment.caller import HEADER, Caller

ONE_PROCESS = f"""
import sys
from flwr.app import Context, Message, Metadata, RecordDict
from flwr_vfl import party_app
from flwr_vfl.protocol import envelope

def send(kind, content):
    message = Message(content=content, metadata=Metadata(0, "", 1, 7, "", "", 4e9, 60, kind))
    reply = party_app()(message, Context(0, 7, {{"vfl-party": sys.argv[1]}}, RecordDict(), {{}}))
    print(reply.has_content(), *sorted({{"torch", "pandas", "sklearn"}} & set(sys.modules)))

send(envelope.HELLO, envelope.seal({{}}, {{}}))
import torch
from flwr_vfl.protocol import wire
from flwr_vfl.schedules.epoch import EpochStep
turn = dict(attempt=0, number=1, version=0, schedule="epoch")
step = EpochStep(**{HEADER}, **turn, gradient=torch.ones(12, 16))
send(envelope.STEP, wire.pack(step))
"""


@pytest.fixture
def party(tmp_path):
    return Caller(tmp_path)


def test_a_greeting_needs_no_torch_and_a_step_reads_no_table(party):
    party.started()
    command = [sys.executable, "-c", ONE_PROCESS, party.file]
    assert subprocess.check_output(command, text=True).splitlines() == ["True", "True torch"]


def test_run_config_cannot_make_a_node_a_party(party):
    party.context.run_config = dict(party.context.node_config)
    party.context.node_config.clear()
    assert party.send(Hello) is party.match() is Refusal.BAD_DATA
    assert not party.store.folder.exists()


def test_a_mistake_in_the_partys_file_goes_to_its_own_console(party, caplog):
    party.configure(max_idz=3)
    assert party.send(Hello).party == "bank"
    assert party.match() is Refusal.BAD_DATA
    assert "unknown key 'max_idz'. Did you mean 'max_ids'?" in caplog.text


def test_an_existing_app_keeps_its_handlers_and_its_mods_wrap_the_new_ones(party):
    seen = []

    def mod(message, context, call_next):
        seen.append(message.metadata.message_type)
        return call_next(message, context)

    app = ClientApp(mods=[mod])
    app.train()(lambda message, context: Message(RecordDict(), reply_to=message))
    party.app = party_app(app)
    assert party.send(Hello).party == "bank"
    assert app(address(RecordDict(), "train", 7), party.context).has_content()
    assert seen == [Hello.message_type, "train"]
