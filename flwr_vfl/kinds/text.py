"""Free text as vectors: components of its character n-grams, or a pretrained encoder's output."""

import base64
import hashlib
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.names import fold
from flwr_vfl.data.table import Table
from flwr_vfl.kinds.pretrained import Network, Pretrained

_COMPONENTS = 128
_BUCKETS, _KEPT_BUCKETS = 2**20, 16_384
# Texts are counted in batches of this many characters, and components are fitted to one batch.
_BATCH = 5_000_000
# Thai, Lao, Burmese, Khmer, kana and Chinese characters, which have no spaces between words.
_UNSPACED = {"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]": 5.0, "[\u3040-\u30ff\u3400-\u9fff]": 2.5}


def holds_text(name: str, column: cells.Column) -> bool:
    """Tell free text from categories, which repeat, and from ids and names, which are short."""
    if isinstance(column, np.ndarray):
        return False
    present = column.filter(~cells.is_missing(column))
    words, codes = cells.distinct(present)
    rare = words.filter(np.bincount(codes) < 5)
    if len(rare) < 10 or (np.bincount(codes)[codes] < 5).mean() < 0.2:
        return False
    texts = [text[:1000] for text in cells.sample(rare).to_pylist()]
    tokens = [token for text in texts for token in text.split() if any(map(str.isalpha, token))]
    count = len(tokens) + sum(
        max(len(re.findall(script, token)) / letters - 1, 0)
        for script, letters in _UNSPACED.items()
        for token in tokens
    )
    capitals = sum(token[0].isupper() for token in tokens)
    could_be_names = capitals > 0.7 * len(tokens) or fold(name).endswith("name")
    return count / len(texts) >= (4.5 if could_be_names else 2.5)


@dataclass(frozen=True)
class Ngrams:
    """The leading singular vectors of a TF-IDF of the words' n-grams of 1 to 4 characters.

    N-grams are hashed, so the model holds no word of anyone's text. The fields are base64: the
    `buckets` that are kept (int32), their `idf`, and `axes` ``[buckets, components]`` (float16).
    """

    buckets: str
    idf: str
    axes: str
    kind: ClassVar[str] = "text"
    features: ClassVar[str] = "components of character n-grams"

    @classmethod
    def fit(cls, column: cells.Column) -> Self | None:
        """Fit to the training rows' texts, unless they share too few n-grams."""
        from sklearn.utils.extmath import randomized_svd

        texts = sorted(filter(None, _distinct_texts(column)[0]))
        texts = texts[:: 1 + sum(map(len, texts)) // _BATCH]
        if len(texts) < 2:
            return None
        counts = _count(texts)
        frequency = np.bincount(counts.indices, minlength=_BUCKETS)
        kept = np.argsort(-frequency, kind="stable")[:_KEPT_BUCKETS]
        kept = kept[frequency[kept] > (len(texts) > 100)]
        idf = (1 + np.log((1 + len(texts)) / (1 + frequency[kept]))).astype(np.float16)
        size = min(_COMPONENTS, len(texts), len(kept))
        axes = randomized_svd(_weigh(counts, kept, idf), size, n_iter=4, random_state=0)[2]
        packed = kept.astype("<i4"), idf.astype("<f2"), axes.T.astype("<f2")
        return cls(*(base64.b64encode(array.tobytes()).decode() for array in packed))

    def embed(self, table: Table, name: str) -> NDArray[np.float32]:
        """Return ``[rows, components]``, with NaN for a text that has no known n-gram."""
        (buckets, idf, axes), (texts, codes) = self._arrays, _distinct_texts(table.columns[name])
        out = np.full((len(texts), axes.shape[1]), np.nan, np.float32)
        batch = np.cumsum([len(text) for text in texts]) // _BATCH
        filled = np.flatnonzero([bool(text) for text in texts])
        for rows in filter(len, np.split(filled, 1 + np.flatnonzero(np.diff(batch[filled])))):
            weights = _weigh(_count([texts[row] for row in rows]), buckets, idf)
            known = np.diff(weights.indptr) > 0
            out[rows[known]] = (weights @ axes)[known]
        return out[codes]

    @cached_property
    def _arrays(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        buckets = np.frombuffer(base64.b64decode(self.buckets), "<i4")
        idf, axes = (np.frombuffer(base64.b64decode(own), "<f2") for own in (self.idf, self.axes))
        return buckets, idf, axes.reshape(len(buckets), -1).astype(np.float32)


@dataclass(frozen=True)
class SentenceEncoder(Pretrained):
    """A model that sentence-transformers can load. It reads only the start of a long text."""

    kind: Literal["text"] = "text"

    def embed(self, table: Table, name: str) -> NDArray[np.float32]:
        """Return ``[rows, width]``, with NaN for an empty text."""
        texts, codes = _distinct_texts(table.columns[name])
        keys = [hashlib.sha256(text.encode()).digest() if text else None for text in texts]
        return self.outputs(table.options.text_encoder, table, texts, keys)[codes]

    @staticmethod
    def load(name: str) -> Network:
        """Return the model of this name on the Hugging Face hub, or in this folder."""
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(name, device="cpu")

        def run(texts: list[str]) -> Any:
            return model.encode(texts, batch_size=len(texts), show_progress_bar=False)

        vocabulary = sorted(model.tokenizer.get_vocab().items())
        return Network(model, run, run(["a"]).shape[1], repr((model.max_seq_length, vocabulary)))


def _distinct_texts(column: cells.Column) -> tuple[list[str], cells.Rows]:
    """Return the distinct texts, of which a missing one is empty, and which each row has."""
    words, codes = cells.distinct(column)
    pairs = zip(words.to_pylist(), cells.is_missing(words), strict=True)
    texts = ["" if is_missing else " ".join(text.split()) for text, is_missing in pairs]
    return [unicodedata.normalize("NFKC", text) for text in texts], codes


def _count(texts: list[str]) -> Any:
    """Return sparse ``[texts, buckets]``. Each distinct word is cut into n-grams only once."""
    from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

    def ngrams(word: str) -> list[str]:
        # The space that marks a word's ends is in every text, so is no n-gram by itself.
        padded = f" {word} "
        return [*word, *(padded[i : i + n] for n in (2, 3, 4) for i in range(len(padded) - n + 1))]

    words = CountVectorizer(analyzer=lambda text: text.casefold().split(), dtype=np.float32)
    counts = words.fit_transform(texts)
    hashing = HashingVectorizer(
        analyzer=ngrams, n_features=_BUCKETS, alternate_sign=False, norm=None, dtype=np.float32
    )
    return counts @ hashing.transform(words.get_feature_names_out())


def _weigh(counts: Any, buckets: NDArray[Any], idf: NDArray[Any]) -> Any:
    from sklearn.preprocessing import normalize

    weights = counts[:, buckets]
    # Sums then run in one order, whichever other texts are in the batch.
    weights.sort_indices()
    weights.data = (1 + np.log(weights.data)) * idf.astype(np.float32)[weights.indices]
    return normalize(weights)
