"""What a `Pool` needs to know of the cache that has been registered with it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import ConfigError
from kvpool.keys import ChunkKey, Key
from kvpool.namespace import Namespace
from kvpool.sharing.chunk_ids import TOKEN, ChunkChain, PromptContext
from kvpool.store import Store
from kvpool.transfer import SectionShare
from kvpool.transfer.peer_prefix import PooledPrefix
from kvpool.transfer.prefix import GroupRequirement, look_up


class RegisteredCache(ABC):
    """A caller's tensors as sections, and the keys under which their chunks are stored."""

    namespace: Namespace
    block_tokens: int
    chunk_tokens: int
    shares: Sequence[SectionShare]
    """One for each cache group."""

    @abstractmethod
    def requirements(self, salt: str) -> Mapping[int, GroupRequirement]:
        """Returns the cache groups that make up a prompt with this salt."""

    @abstractmethod
    def chunk_keys(self, tokens: NDArray[np.int64], salt: str) -> list[ChunkKey]: ...

    def find(
        self, store: Store, tokens: NDArray[np.int64], salt: str, keys: Sequence[ChunkKey]
    ) -> PooledPrefix:
        """Returns what the store has of a prompt, whose `chunk_keys` are `keys`."""
        return PooledPrefix(look_up(store, self.requirements(salt), 0, keys, ()))

    def copies_of(self, tokens: NDArray[np.int64], salt: str) -> list[Key]:
        """Returns the key of every object from which a load of this prompt could take its bytes."""
        groups = self.requirements(salt).values()
        return [
            key + suffix
            for key in self.chunk_keys(tokens, salt)
            for each in groups
            for suffix in each.suffixes
        ]


def chain_keys(namespace: bytes, chunk_tokens: int, tokens: NDArray[np.int64], salt: str) -> list[ChunkKey]:
    """Returns a prompt's chunk keys in format 2."""
    if (tokens != tokens.astype(TOKEN)).any():
        raise ConfigError(f"Token ids must be from 0 to {np.iinfo(TOKEN).max:,}.")
    return ChunkChain(namespace, chunk_tokens, PromptContext(salt)).extend(tokens)
