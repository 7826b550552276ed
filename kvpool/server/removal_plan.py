"""Works out which objects go when a prompt is forgotten, from the tree of prefixes that keys spell out.

The head stays as far as another prompt branches off it. All that continues the rest goes with it, since no
request could reach that any more. These functions take long on a large pool, so a server calls them off its
event loop.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvpool.errors import UnsupportedError
from kvpool.keys import CHUNK, CHUNK_KEY, KEY_BYTES, NAMESPACE, PARENT, PARENT_BYTES, Key, split_keys
from kvpool.store import Store

_ChunkKey = Annotated[bytes, msgspec.Meta(min_length=40, max_length=40)]
_LINK = slice(CHUNK.start, CHUNK.start + PARENT_BYTES)
"""The part of a chunk's id that its children have as their parent."""


class StoredPrompt(msgspec.Struct):
    """One prompt as one namespace stores it."""

    chunk_keys: Annotated[list[_ChunkKey], msgspec.Meta(min_length=1)]
    suffixes: list[Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)]]
    chunk_tokens: Annotated[int, msgspec.Meta(ge=1)]
    has_rest: bool
    """It goes on past its last whole chunk, so what follows that chunk may be another prompt."""
    tails: list[_ChunkKey] = []
    """The partial tails that end within it, as its earlier turns left them. They lead to no other prompt."""

    @property
    def namespace(self) -> bytes:
        return self.chunk_keys[0][NAMESPACE]


class RemovalPlan(NamedTuple):
    """The objects to remove, and how that came about."""

    keys: list[Key]
    kept_tokens: int
    kept_whole: bool
    """None of the prompt's chunks goes."""
    last_branch: int
    """The tokens before the last branch that certainly leads to another prompt."""
    continuation_tokens: int

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "keys"}


def keys_in(namespaces: Sequence[bytes], store: Store) -> bytes | None:
    """Returns the joined keys that a store has in these namespaces, or None if it cannot list them."""
    try:
        return b"".join(map(store.list_keys, namespaces))
    except UnsupportedError:
        return None


def plan_removal(
    prompts: Sequence[StoredPrompt], stored: bytes, pinned: Sequence[bytes] = (), keep: int | None = None
) -> RemovalPlan:
    """Plans to remove a prompt from namespaces that read each other.

    `stored` has the keys of all that is known to be in them, and `pinned` those of each other pin. `keep`
    says how many leading tokens stay, whatever other prompts need.
    """
    trees = [_PrefixTree(prompt, stored) for prompt in prompts]
    last_branch = max((tree.last_branch() for tree in trees), default=0)
    if keep is None:
        pins = (_PrefixTree(prompt, keys).pinned_head() for prompt in prompts for keys in pinned)
        keep = max([last_branch, *(tree.doubtful_head() for tree in trees), *pins])
    keys: list[Key] = []
    continuation_tokens = 0
    for prompt, tree in zip(prompts, trees, strict=True):
        own = prompt.chunk_keys[(first := keep // prompt.chunk_tokens) :]
        following = split_keys(tree.descendants(first).tobytes())
        chunks = dict.fromkeys(key[CHUNK_KEY] for key in following)
        # A tier that lists nothing may have more objects of a chunk than were seen.
        keys += [*(chunk + suffix for chunk in (*own, *chunks) for suffix in prompt.suffixes), *following]
        continuation_tokens = max(continuation_tokens, len(chunks) * prompt.chunk_tokens)
    return RemovalPlan(
        list(dict.fromkeys(keys)), keep, bool(prompts and not keys), last_branch, continuation_tokens
    )


class _PrefixTree:
    """A prompt's chunks, and the other objects of its namespace in the order of their parents."""

    def __init__(self, prompt: StoredPrompt, keys: bytes) -> None:
        self._prompt = prompt
        self._path = np.frombuffer(b"".join(key[_LINK] for key in prompt.chunk_keys), np.uint64)
        rows = np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES)
        rows = rows[(rows[:, NAMESPACE] == np.frombuffer(prompt.namespace, np.uint8)).all(axis=1)]
        self._is_present = np.isin(self._path, _column(rows, _LINK))
        tails = np.frombuffer(b"".join(key[_LINK] for key in prompt.tails), np.uint64)
        rows = rows[~np.isin(_column(rows, _LINK), np.concatenate([self._path, tails]))]
        self._rows = rows[np.argsort(_column(rows, PARENT))]
        self._links, self._parents = _column(self._rows, _LINK), _column(self._rows, PARENT)

    def last_branch(self) -> int:
        return self._end_of_last(np.isin(self._path[:-1], self._parents))

    def doubtful_head(self) -> int:
        """Returns all of the whole chunks if they may be a system prompt, with a short question after it.

        One continuation is taken for the prompt's own answer.
        """
        followers = np.unique(self._links[self._parents == self._path[-1]])
        is_doubtful = self._prompt.has_rest and len(followers) > 1
        return len(self._path) * self._prompt.chunk_tokens if is_doubtful else 0

    def pinned_head(self) -> int:
        """Returns how many tokens the keys share with the prompt, unless they are known to contain it."""
        contains_it = self._is_present[-1] and not self._prompt.has_rest
        return 0 if contains_it else self._end_of_last(self._is_present)

    def descendants(self, first: int) -> NDArray[np.uint8]:
        """Returns the keys of the other objects that can be reached only through chunk `first`."""
        is_reached, parents = np.zeros(len(self._rows), np.bool_), self._path[first:]
        while len(parents):
            spans = (np.searchsorted(self._parents, parents, side) for side in ("left", "right"))
            children = np.concatenate([np.arange(*span) for span in zip(*spans, strict=True)])
            children = children[~is_reached[children]]  # Made-up keys can link in a circle.
            is_reached[children] = True
            parents = np.unique(self._links[children])
        return np.compress(is_reached, self._rows, axis=0)

    def _end_of_last(self, is_marked: NDArray[np.bool_]) -> int:
        return (int(np.flatnonzero(is_marked).max(initial=-1)) + 1) * self._prompt.chunk_tokens


def _column(rows: NDArray[np.uint8], field: slice) -> NDArray[np.uint64]:
    return np.ascontiguousarray(rows[:, field]).view(np.uint64).ravel()
