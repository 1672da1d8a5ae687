"""The execution backend of the training loop. Fine-tuning uses a subclass based on Accelerate."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class TrainingEngine:
    """Trains in one process on one device.

    Attributes:
        is_main_process: Whether this process writes the checkpoints and outputs.
    """

    def __init__(self, device: torch.device, *, is_main_process: bool = True) -> None:
        self.device = device
        self.is_main_process = is_main_process

    def prepare_training(
        self, network: nn.Module, optimizer: Optimizer
    ) -> tuple[nn.Module, Optimizer]:
        return network, optimizer

    def select_shard(self, case_indices: np.ndarray) -> np.ndarray:
        """Return the cases that this process works on."""
        return case_indices

    def accumulate_gradients(self, network: nn.Module) -> AbstractContextManager:
        """Return a context that defers gradient synchronization to a later batch of the step."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over all processes."""
        return tensor
