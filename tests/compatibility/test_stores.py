"""What earlier releases stored still opens, and gives what they gave."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from tests.compatibility.cases import (
    CHECKPOINTS,
    MODELS,
    embeddings_of,
    of_format,
    predict_case,
    train_case,
)


def both_formats(cases):
    return [(version, case) for version in (1, 2) for case in of_format(cases, version)]


def recorded(stores, case):
    return json.loads((stores / f"{case}.json").read_text())


@pytest.mark.parametrize(("version", "case"), both_formats(MODELS))
def test_a_model_predicts_as_it_did(stores, version, case):
    stores = stores[version]
    expected = pd.DataFrame(recorded(stores, case)["predictions"])
    frame = predict_case(case, stores / "data", stores / case)
    assert frame.pop("failed").eq("").all()
    if "multiclass" in case:
        added = frame.filter(like="probability_")
        np.testing.assert_allclose(added.max(axis=1), expected["probability"], atol=1e-4)
        frame = frame.drop(columns=added.columns)
    pd.testing.assert_frame_equal(frame, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "case"), both_formats(CHECKPOINTS))
def test_an_unfinished_training_resumes(stores, tmp_path, version, case):
    """The parties end where the release took them. The final head is fitted by today's code."""
    stores = stores[version]
    expected, data = recorded(stores, case), stores / "data"
    out = shutil.copytree(stores / case, tmp_path / case)
    (begun,) = (out / "parties" / "a" / "models").iterdir()
    metrics = train_case(case, data, out)
    assert list(begun.parent.iterdir()) == [begun]
    # Format 2 recorded an undisturbed training, and a resumption greets the parties again.
    assert metrics["exchanges"] == expected["exchanges"] + (version == 2)
    np.testing.assert_allclose(embeddings_of(case, data, out), expected["embeddings"], atol=1e-3)
    predicted = predict_case(case, data, out)["prediction"]
    assert (predicted == expected["predictions"]["prediction"]).mean() > 0.8
    if "hooks" in CHECKPOINTS[case]:
        # Three teams get gradients after the start and after each round but the last.
        saved = load_file(out / "server" / "models" / "default" / "model.safetensors")
        assert saved["hooks/0/batches"] == 3 * 3
