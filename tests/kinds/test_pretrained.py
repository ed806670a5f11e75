"""Tiny encoders with random weights, in folders, so that nothing is downloaded."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from flwr_vfl.clients.config import load_party
from flwr_vfl.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))


def save_backbone(folder, seed):
    timm = pytest.importorskip("timm")
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    config = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "classifier": "fc"}
    document = {"architecture": "test_resnet", "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(document))
    return folder


def save_images(folder, rows):
    folder.mkdir(exist_ok=True)
    for row in rows:
        pixels = np.random.default_rng(row).integers(0, 256, (8 + row, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{row:02}.png")
    return folder


def test_only_new_content_is_encoded_and_other_weights_are_refused(tmp_path, fit, read):
    backbone, scans = save_backbone(tmp_path / "net", 0), save_images(tmp_path / "in", range(40))
    table, fitted = fit(scans, image_encoder=backbone)
    first, (column,) = fitted.transform(table), fitted.layout
    assert column.is_vector
    assert len(np.unique(first, axis=0)) == 40

    batches, embedder = [], fitted.columns[0][1].embedder
    module = embedder._network(embedder.name).module
    module.register_forward_hook(lambda _, inputs, outputs: batches.append(len(outputs)))
    shutil.copy(save_images(scans, [40, 41]) / "00.png", scans / "copy.png")
    second = fitted.transform(read(scans))
    assert batches == [2]
    assert np.array_equal(second[[*range(40), 42]], first[[*range(40), 0]])
    for file in (tmp_path / "home").rglob("*.safetensors"):
        file.write_bytes(b"damaged")
    np.testing.assert_allclose(fitted.transform(read(scans)), second, atol=1e-3)

    moved = shutil.copytree(backbone, tmp_path / "moved")
    save_backbone(backbone, 1)
    with pytest.raises(InputError, match="has other weights"):
        fitted.transform(read(scans))
    config = 'name = "a"\nstore = "store"\ndata = "in"\nimage_encoder = "moved"'
    (file := moved.with_name("party.toml")).write_text(config)
    again = fitted.transform(load_party(file).dataset("train").table)
    np.testing.assert_allclose(again, second, atol=1e-3)
    with pytest.raises(InputError, match=r"cannot be loaded .* Name a timm model"):
        fit(scans, image_encoder=scans)


def test_a_sentence_encoder_gives_its_own_vectors(tmp_path, fit):
    library = pytest.importorskip("sentence_transformers")
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "late", "box", "very", "good"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    texts = [" ".join(np.random.default_rng(row).choice(words[5:], 5)) for row in range(40)]
    table, fitted = fit(pd.DataFrame({"id": range(41), "t": [*texts, ""]}), text_encoder=tmp_path)
    x, own = fitted.transform(table), library.SentenceTransformer(str(tmp_path)).encode(texts)
    np.testing.assert_allclose(
        x[:40, :8], (own - own.mean(0)) / own.var(0).mean() ** 0.5, atol=1e-3
    )
    assert x[:, 8].tolist() == [0] * 40 + [1]
