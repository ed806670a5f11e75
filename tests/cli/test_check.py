from pathlib import Path

import pytest

JOB = 'labels = "labels.csv"\ntarget = "y"\nout = "model"\n[parties]\nbank = "bank.csv"'
PARTY_ROWS = [
    "amount number decimal comma",
    "plan category 3 categories",
    "same ignore it is constant",
]
LABEL_ROWS = ["y binary target no (20), yes (20); positive: yes", "copy boolean"]


@pytest.fixture(autouse=True)
def files(cli):
    rows = "".join(f"{r:03d};{r},5;{'ABC'[r % 3]}x;1\n" for r in range(25, 60))
    Path("bank.csv").write_text(f"id;amount;plan;same\n{rows}")
    rows = "".join(f"{r:03d},{('no', 'yes')[r % 2]},{('f', 't')[r % 2]}\n" for r in range(40))
    Path("labels.csv").write_text(f"id,y,copy\n{rows}")
    Path("job.toml").write_text(JOB)
    Path("party.toml").write_text('name = "bank"\nstore = "store"\ndata = "bank.csv"')
    Path("holder.toml").write_text(
        'store = "s"\nlabels = "labels.csv"\ntarget = "y"\nparties = "bank"'
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("bank.csv", PARTY_ROWS),
        ("--party bank.csv", PARTY_ROWS),
        ("party.toml", PARTY_ROWS),
        ("bank.csv --set columns.plan=ignore", ["bank.csv: 1 inputs from each of 35 rows"]),
        ("labels.csv --target y", LABEL_ROWS),
        ("--labels labels.csv --target y", LABEL_ROWS),
        ("holder.toml", LABEL_ROWS),
        ("job.toml", LABEL_ROWS + PARTY_ROWS),
        ("--labels labels.csv --target y --party bank.csv", LABEL_ROWS + PARTY_ROWS),
    ],
)
def test_it_says_what_would_be_read_and_writes_nothing(cli, arguments, expected):
    before = set(Path().rglob("*"))
    ran = cli(f"check {arguments}")
    assert ran.status == 0
    assert [row for row in expected if row not in ran.rows] == []
    assert set(Path().rglob("*")) == before


def test_a_job_gets_its_matches_and_warnings(cli):
    out = cli("check job.toml").out
    assert "15 rows that match a label; 20 rows dropped" in out
    assert "Few rows match: 'bank' holds only 15 of the 40" in out
    assert "Column 'copy' gives the target away" in out


@pytest.mark.slow
def test_the_labels_file_given_as_a_party_is_pointed_out(cli, quick):
    warning = "The party 'labels' reads the labels file"
    assert warning not in cli("check job.toml").out
    assert warning in cli("check job.toml --party ./labels.csv").out
    assert warning in cli("train job.toml --party labels.csv --defense none --rounds 1").out
    ignoring = "--party labels.csv --set parties.labels.columns.y=ignore"
    assert warning not in cli(f"check job.toml {ignoring}").out


def test_a_files_text_is_neither_markup_nor_a_terminal_command(cli):
    Path("odd.csv").write_text("id,[bold]a[/x],b\x1b[2Jc\n1,1,2\n2,2,1")
    out = cli("check odd.csv").out
    assert "[bold]a[/x]" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Give a data file"),
        ("gone.csv", "gone.csv: there is no such file"),
        ("--labels labels.csv", "'target' is missing"),
        ("job.toml --party bank=seven.csv", "leading zeros"),
        ("job.toml --set dataset=new", "data set 'new'"),
        ("party.toml --id uid", "party.toml alone"),
        ("states.csv", "no id column"),
        ("rows.toml", "gone.csv: there is no such file"),
        ("predict.toml", "Did you mean 'certify'"),
    ],
)
def test_a_mistake_has_status_two(cli, arguments, words):
    Path("seven.csv").write_text("id,x\n7,1\n8,2")
    Path("states.csv").write_text("customer,state,x\na,CA,1\nb,ID,2\nc,NY,3\nd,NY,4")
    for table, line in {"rows": 'new = "gone.csv"', "predict": "certfy = true"}.items():
        Path(f"{table}.toml").write_text(f"{Path('holder.toml').read_text()}\n[{table}]\n{line}")
    ran = cli(f"check {arguments}")
    assert ran.status == 2
    assert words in ran.err


def test_a_partys_rows_to_score_may_be_too_few_to_train_on(cli):
    Path("one.csv").write_text("id;amount;plan;same\n001;1,5;Ax;1")
    Path("party.toml").write_text('name = "bank"\nstore = "s"\ndata = { week = "one.csv" }')
    ran = cli("check party.toml")
    assert (ran.status, "1 rows" in ran.out) == (0, True)


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_partys_error_says_where_its_key_goes_only_if_a_key_resolves_it(cli, command):
    Path("bank.csv").write_text("customer,amount\n001,5\n002,6\n")
    assert "the key is parties.bank.id." in cli(f"{command} job.toml").err
    Path("bank.csv").write_text("id,amount\n'width',5\n'width',6\n")
    error = cli(f"{command} job.toml").err
    assert "duplicate id" in error
    assert "parties.bank" not in error
