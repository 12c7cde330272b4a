"""How a batch's tokens are laid out in a flat list: all of them in their rows, or only those that the loss needs.

All tensors here are on the host. A token's number is `row * length + column` in the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: Sequences with a shorter common start than this, such as one that is only a first token, do not share it.
_SHORTEST_SHARED = 8


class Layout(NamedTuple):
    ends: Tensor
    """As in `Visibility`, with no window."""
    sequences: Sequence[Tensor]
    """As in `Visibility`."""
    columns: Tensor
    """Windows count columns of the batch, padding included. This rises along the list, by as much as they do."""

    def within(self, window: int | None) -> "Layout":
        """The same, but that a query sees only the keys less than `window` columns before it."""
        if window is None:
            return self
        ends = self.ends.minimum(torch.searchsorted(self.columns, self.columns + window))
        return self if torch.equal(ends, self.ends) else Layout(ends, (), self.columns)


class Packed(NamedTuple):
    layout: Layout
    sources: Tensor
    """The batch's token at each place of the list."""
    places: Tensor
    """The place of each of the batch's tokens. One that was left out has any place."""


def documents(batch: int, length: int, positions: Tensor | None) -> list[Tensor]:
    """The tokens of each row. Where `positions` do not count up by one, a new document begins, as in Transformers."""
    begins = torch.zeros(batch, length, dtype=torch.bool, device="cpu")
    begins[:, 0] = True
    if positions is not None:
        begins[:, 1:] = positions.diff() != 1
    return list(torch.arange(batch * length, device="cpu").tensor_split(begins.flatten().nonzero()[1:, 0]))


def in_rows(rows: Sequence[Tensor], is_real: Tensor | None) -> Layout:
    """Every token stays. Nobody sees padding, and padding sees the tokens before it."""
    tokens = torch.cat(list(rows))
    ends = torch.cat([(each[-1] + 1).expand(len(each)) for each in rows])
    if is_real is None or is_real.all():
        return Layout(ends, rows, tokens)
    return Layout(ends.where(is_real.flatten(), tokens), (), tokens)


def pack(
    rows: Sequence[Tensor], ids: Tensor, positions: Tensor, is_real: Tensor, is_needed: Tensor, longest_shared: float
) -> Packed | None:
    """Leave out padding, and all after a document's last needed token. List a start that several share only once.

    The tensors are rows. Documents that span more than `longest_shared` columns share nothing. The list is a walk of
    the documents' prefix tree: all that follows a token in any document comes straight after it. Returns None if
    there is no token to keep.
    """
    ids, positions, is_real, is_needed = ids.flatten(), positions.flatten(), is_real.flatten(), is_needed.flatten()
    kept = [row[is_real[row] & (row <= row[is_needed[row]].max())] for row in rows if is_needed[row].any()]
    if not kept:
        return None
    may_share = all(row[-1] - row[0] < longest_shared for row in kept)
    texts = [torch.stack([ids[row], positions[row]], 1) for row in kept]
    order = sorted(range(len(kept)), key=lambda at: texts[at].flatten().tolist()) if may_share else range(len(kept))
    places, ends = torch.empty_like(ids), torch.empty_like(ids)
    sequences: list[Tensor] = []
    sources, count, before = [], 0, None
    for at in order:
        shared = _common_length(texts[before], texts[at]) if may_share and before is not None else 0
        sequence = torch.arange(count - shared, count - shared + len(kept[at]), device="cpu")
        if shared:
            sequence[:shared] = sequences[-1][:shared]
        count, before = count + len(sequence) - shared, at
        places[kept[at]], ends[sequence] = sequence, count
        sequences.append(sequence)
        sources.append(kept[at][shared:])
    is_left_out = torch.ones_like(is_real).index_fill_(0, torch.cat(kept), False)
    places[is_left_out] = is_left_out.nonzero()[:, 0] % count  # spread, since their gradients of zero are added there
    # Where documents may share, no window reaches to their ends, so any columns that rise slowly enough will do.
    columns = torch.zeros(count, dtype=torch.int64, device="cpu") if may_share else torch.cat(sources)
    return Packed(Layout(ends[:count], sequences, columns), torch.cat(sources), places)


def _common_length(left: Tensor, right: Tensor) -> int:
    length = min(len(left), len(right))
    common = int((left[:length] == right[:length]).all(1).cumprod(0).sum())
    return common if common >= _SHORTEST_SHARED else 0
