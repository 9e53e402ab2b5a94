"""Choosing the cells of a mask, with one wait of the host."""

from torch import Tensor


def true_cells(mask: Tensor) -> Tensor:
    """int64 [N]: where the flattened mask is True.

    The host waits for the device to learn N. So ask before the forward pass, and only once:
    `tensor[mask]` waits each time, and again in the backward pass.
    """
    return mask.flatten().nonzero()[:, 0]


def at_cells(tensor: Tensor, cells: Tensor, n_axes: int = 2) -> Tensor:
    """What `tensor[mask]` gives, for the `true_cells` of a mask over the first `n_axes` axes."""
    return tensor.flatten(0, n_axes - 1).index_select(0, cells)
