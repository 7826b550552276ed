"""The traffic of the `no_pool` benchmark: questions about documents, whose text the pool may have."""

import random
from dataclasses import dataclass

REUSES = ("cold", "pooled", "shared")
"""The pool lacks every document; has every one; has every one, and each gets several questions."""
QUESTIONS_PER_SHARED_DOCUMENT = 4
QUESTION_TOKENS, ANSWER_TOKENS = (8, 56), (8, 40)
"""The least and the most. They vary so that requests end apart, and some need a block while they decode."""


@dataclass(frozen=True)
class Question:
    prompt: bytes
    """A byte is a token."""
    answer_tokens: int


@dataclass(frozen=True)
class Workload:
    reuse: str
    at_once: bool
    document_tokens: int
    document_count: int

    @property
    def is_pooled(self) -> bool:
        return self.reuse != "cold"

    def documents(self) -> list[bytes]:
        """Returns documents that no engine or store has seen."""
        return [random.randbytes(self.document_tokens) for _ in range(self.document_count)]

    def questions(self, documents: list[bytes]) -> list[Question]:
        """Returns new questions, whose lengths are the same in every call.

        Those about one document follow each other, so that vLLM's own prefix cache can serve them.
        """
        lengths = random.Random(0)
        return [
            Question(
                document + random.randbytes(lengths.randint(*QUESTION_TOKENS)),
                lengths.randint(*ANSWER_TOKENS),
            )
            for document in documents
            for _ in range(QUESTIONS_PER_SHARED_DOCUMENT if self.reuse == "shared" else 1)
        ]

    def __str__(self) -> str:
        pace = "at once" if self.at_once else "one at a time"
        return f"{self.reuse}, {self.document_count} x {self.document_tokens:,} tokens {pace}"
