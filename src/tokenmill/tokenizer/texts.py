"""The tokenizer of an embedder or a reranker, which frames a text or a pair with its own tokens."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import normalizers

from tokenmill.backends.step import Ints
from tokenmill.tokenizer.pretrained import read_tokenizer_files
from tokenmill.tokenizer.tokenizer import Tokenizer


class TextTokenizer(Tokenizer):
    """Frames texts itself, so that a query is encoded once, and any text can be cut first."""

    def __init__(self, folder: Path, is_for_pairs: bool, lowercases: bool) -> None:
        super().__init__(files := read_tokenizer_files(folder))
        self.truncation_side = files.truncation_side
        pipeline = self._pipeline
        if lowercases:
            steps = [normalizers.Lowercase(), *filter(None, [pipeline.normalizer])]
            pipeline.normalizer = normalizers.Sequence(steps)
        sample = pipeline.encode("a", "a" if is_for_pairs else None)
        self._frame: list[Ints | int] = []
        """Runs of special tokens, and between them the number of the text that goes there."""
        self._num_first_type = 0
        """How many of the special tokens come before those of the second type."""
        places = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        self._num_first_texts = 0
        for part, run in groupby(places, lambda place: place[0]):
            _, ids, types = zip(*run, strict=True)
            self._frame.append(np.array(ids, np.int32) if part is None else part)
            if part is None:
                self._num_first_type += types.count(0)
            else:
                self._num_first_texts += types[0] == 0
        self.num_special: int = sum(sample.special_tokens_mask)

    def encode_all(self, texts: Sequence[str]) -> list[Ints]:
        """With no frame. It lets other threads run."""
        encoded = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def framed(self, *parts: Ints) -> tuple[Ints, int]:
        """Gives all the ids, and where those of the second type begin."""
        ids = np.concatenate([parts[e] if isinstance(e, int) else e for e in self._frame])
        return ids, self._num_first_type + sum(map(len, parts[: self._num_first_texts]))

    def with_start(self, ids: list[int]) -> list[int]:
        """As the model gets them, with the end too. A reranker's would have an empty document."""
        text = np.array(ids, np.int32)
        framed: list[int] = self.framed(text, text[:0])[0].tolist()
        return framed
