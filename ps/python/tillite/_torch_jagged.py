"""The input and output of an EmbeddingBagCollection, with the names and methods that TorchRec gives them."""
from __future__ import annotations

from typing import Any, Callable, Mapping, Optional, Sequence

import torch
from torch.nn import functional


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    """Where each bag starts, and then where the last one ends."""
    return functional.pad(lengths.cumsum(0), (1, 0))


class KeyedJaggedTensor:
    """A batch of bags of ids, for several features. Give either `lengths` or `offsets`.

    With B samples in the batch, bag `f * B + i` is feature `keys[f]` of sample i. `values` holds the ids of all bags
    in that order, and `weights` may hold a factor for each id.
    """

    def __init__(self, keys: Sequence[str], values: torch.Tensor, weights: Optional[torch.Tensor] = None,
                 lengths: Optional[torch.Tensor] = None, offsets: Optional[torch.Tensor] = None) -> None:
        if lengths is None:
            if offsets is None:
                raise ValueError("a KeyedJaggedTensor needs the `lengths` or the `offsets` of its bags")
            lengths = torch.as_tensor(offsets).diff()
        self._keys = list(keys)
        self._values = torch.as_tensor(values)
        self._weights = None if weights is None else torch.as_tensor(weights)
        self._lengths = torch.as_tensor(lengths)

    @classmethod
    def from_lengths_sync(cls, keys: Sequence[str], values: torch.Tensor, lengths: torch.Tensor,
                          weights: Optional[torch.Tensor] = None) -> KeyedJaggedTensor:
        return cls(keys, values, weights, lengths=lengths)

    @classmethod
    def from_offsets_sync(cls, keys: Sequence[str], values: torch.Tensor, offsets: torch.Tensor,
                          weights: Optional[torch.Tensor] = None) -> KeyedJaggedTensor:
        return cls(keys, values, weights, offsets=offsets)

    @classmethod
    def from_dict(cls, features: Mapping[str, Any]) -> KeyedJaggedTensor:
        """Each feature is a tensor with an id or a row of ids for each sample, or a list with a list for each."""
        values, lengths = [], []
        for bags in features.values():
            if isinstance(bags, (list, tuple)) and all(hasattr(bag, "__len__") for bag in bags):
                ids = [one for bag in bags for one in bag]
                values.append(torch.tensor(ids) if ids else torch.empty(0, dtype=torch.int64))
                lengths.append(torch.tensor([len(bag) for bag in bags], dtype=torch.int64))
            else:
                bags = torch.as_tensor(bags)
                values.append(bags.flatten())
                lengths.append(torch.full((len(bags),), bags.shape[1:].numel(), device=bags.device))
        if len(set(map(len, lengths))) != 1:
            sizes = ", ".join(f'"{key}" has {len(each)}' for key, each in zip(features, lengths))
            raise ValueError(f"every feature needs a bag for each sample, but {sizes or 'there is no feature'}")
        return cls(list(features), torch.cat(values), lengths=torch.cat(lengths))

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> torch.Tensor:
        return self._values

    def lengths(self) -> torch.Tensor:
        return self._lengths

    def offsets(self) -> torch.Tensor:
        return offsets_of(self._lengths)

    def weights_or_none(self) -> Optional[torch.Tensor]:
        return self._weights

    def stride(self) -> int:
        """The number of samples."""
        return len(self._lengths) // max(len(self._keys), 1)

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> KeyedJaggedTensor:
        weights = None if self._weights is None else move(self._weights)
        return type(self)(self._keys, move(self._values), weights, move(self._lengths))

    def to(self, device: Any, non_blocking: bool = False) -> KeyedJaggedTensor:
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> KeyedJaggedTensor:
        return self._map(torch.Tensor.pin_memory)


class KeyedTensor:
    """A row for each sample. Its columns are the pooled features side by side, in the order of `keys`."""

    def __init__(self, keys: Sequence[str], length_per_key: Sequence[int], values: torch.Tensor) -> None:
        self._keys = list(keys)
        self._length_per_key = list(length_per_key)
        self._values = values

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> torch.Tensor:
        return self._values

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return [sum(self._length_per_key[:index]) for index in range(len(self._keys) + 1)]

    def to_dict(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._keys, self._values.split(self._length_per_key, 1)))

    def __getitem__(self, key: str) -> torch.Tensor:
        if key not in self._keys:
            raise KeyError(f"there is no feature {key!r}; there are {', '.join(self._keys)}")
        index = self._keys.index(key)
        return self._values.narrow(1, sum(self._length_per_key[:index]), self._length_per_key[index])
