"""Measures the tensors that a computation creates, and simulates running out of memory."""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tiltyard.learner.gradient import GradientAccumulator


class LargestTensorTracker(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


class SavedTensorTracker(torch.autograd.graph.saved_tensors_hooks):
    """Records the peak number of elements that autograd saves, excluding frozen weights."""

    def __init__(self):
        self.max_element_count = self._element_count = 0
        super().__init__(self._track_tensor, lambda tensor: tensor)

    def _track_tensor(self, tensor):
        saved_tensor, element_count = tensor.detach(), tensor.numel() * tensor.requires_grad
        self._add_elements(element_count)
        weakref.finalize(saved_tensor, self._add_elements, -element_count)
        return saved_tensor

    def _add_elements(self, element_count):
        self._element_count += element_count
        self.max_element_count = max(self.max_element_count, self._element_count)


@contextmanager
def limit_tree_size(max_node_count, is_active=lambda: True):
    """Make the learner run out of memory on larger trees, after their backward pass."""
    backpropagate = GradientAccumulator._backpropagate

    def run_or_fail(self, lora, reference, index, batch):
        result = backpropagate(self, lora, reference, index, batch)
        if len(batch.tree) > max_node_count and is_active():
            raise torch.OutOfMemoryError
        return result

    with patch.object(GradientAccumulator, "_backpropagate", run_or_fail):
        yield
