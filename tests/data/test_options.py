import subprocess
import sys

import pytest

from flwr_vfl.data.options import LabelOptions
from flwr_vfl.errors import InputError


def test_options_survive_json():
    values = {"id": ["a", "b"], "target": "y", "positive": 1, "separator": "tab", "max-rows": 5}
    options = LabelOptions.parse(values, "job.toml")
    assert (options.id, options.positive, options.separator) == (("a", "b"), "1", "\t")
    assert LabelOptions.model_validate_json(options.model_dump_json()) == options


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"normalise_ids": True}, "Did you mean 'normalize_ids'"),
        ({"columns": {"a": "categorical"}}, "Did you mean 'category'"),
        ({"separator": "::"}, "one character"),
        ({"encoding": "hex"}, "text encoding"),
        ({"id": []}, "at least one column"),
        ({"id": "y"}, "different columns"),
    ],
)
def test_a_bad_option_is_named(values, message):
    with pytest.raises(InputError, match=rf"job\.toml: .*{message}"):
        LabelOptions.parse({"target": "y", **values}, "job.toml")


def test_options_and_splitting_import_nothing_heavy():
    code = "import sys, flwr_vfl.data.options, flwr_vfl.data.labels.splitting; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "pyarrow", "sklearn", "torch", "flwr"} & set(modules)
