"""Which keys each query of a flat list of tokens sees. It is worked out on the host, once for all layers."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Visibility:
    """Query i sees key j if `j <= i < ends[j]`.

    `sequences` may say the same in another form: lists of tokens, in which a token sees just those up to itself.
    Every token is in one or more of them. They are empty where there is no such form, as with padding or a window.
    """

    def __init__(self, ends: Tensor, sequences: Sequence[Tensor], device: torch.device) -> None:
        self.sequences, self._device = sequences, device
        tokens = torch.arange(len(ends), device="cpu")
        self._starts = torch.searchsorted(ends.cummax(0).values, tokens, right=True).minimum(tokens)
        #: The most keys that lie between a query and the first that it sees.
        self.longest_reach = int((tokens - self._starts).max()) + 1
        is_blind = ends.cummax(0).values <= tokens
        #: Which queries see no key, or None if all see some.
        self.blind = is_blind.to(device) if is_blind.any() else None
        self.starts, self.ends = (each.to(device, torch.int32) for each in (self._starts, ends))
        self.batches, self.places = self._batched() if len(sequences) > 1 else ([], self.starts)

    def first_key_of(self, query: int) -> int:
        """Neither this query nor a later one sees an earlier key."""
        return int(self._starts[query])

    def _batched(self) -> tuple[list[Tensor], Tensor]:
        """The sequences as matrices of token numbers, and where each token is when those are flattened and joined.

        Each row is padded to at most twice its length.
        """
        groups: list[list[Tensor]] = []
        for sequence in sorted(self.sequences, key=len, reverse=True):
            if not groups or 2 * len(sequence) < len(groups[-1][0]):
                groups.append([])
            groups[-1].append(sequence)
        batches, places, offset = [], torch.empty(len(self._starts), dtype=torch.int64, device="cpu"), 0
        for group in groups:
            width = len(group[0])
            # A row is padded with its own tokens, whose results there are not used.
            batches.append(torch.stack([torch.cat([each, each])[:width] for each in group]).to(self._device))
            for sequence in group:
                places[sequence] = torch.arange(offset, offset + len(sequence), device="cpu")
                offset += width
        return batches, places.to(self._device)
