"""Tells the compiler which sizes change from one micro-batch to the next."""

import torch
from torch import Tensor


def mark_dynamic(tensor: Tensor, *dims: int, hint: int | None = None) -> Tensor:
    """Return `tensor`, whose sizes in `dims` will not cause a recompilation.

    Kernels are tuned for the size `hint`, or if it is None, for the size in their first call.
    """
    for dim in dims:
        torch._dynamo.mark_dynamic(tensor, dim, hint_override=hint)
    return tensor
