"""An ensemble of user-defined pooling modules."""

import copy
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Self

import torch
from torch import Tensor, nn

from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.ensemble import Ensemble, InstanceOutputs
from heedmap.utils.errors import HeedmapError

PoolingFactory = Callable[[int, int], nn.Module]
"""Called with (feature_dim, output_count). The module's `forward(features, mask)` receives
(bags, instances, feature_dim) and (bags, instances), and returns logits (bags, output_count) and
scores (bags, instances, output_count)."""


class CustomEnsemble(Ensemble):
    """Runs each member's module sequentially on standardized, zero-padded features.

    The attention is the softmax of a module's scores. It distributes the module's logit over the
    instances.
    """

    is_thread_safe = False

    def __init__(
        self,
        feature_dim: int,
        finding_count: int,
        *,
        member_count: int,
        pooling_factory: PoolingFactory,
    ) -> None:
        super().__init__(feature_dim, member_count)
        self.finding_count = finding_count
        self.members = nn.ModuleList(
            pooling_factory(feature_dim, finding_count) for _ in range(member_count)
        )
        self.compute_probe_outputs()  # Initializes lazy layers and validates the output shapes.

    def forward(
        self,
        features: Tensor,
        layout: BagLayout,
        dtype: torch.dtype | None = None,
        members: slice = slice(None),
        member_mask: Tensor | None = None,
    ) -> InstanceOutputs:
        member_indices = range(len(self.members))[members]
        outputs = self.centre.new_zeros(
            2, *layout.mask.shape, len(member_indices), self.finding_count
        )
        for column, member_index in enumerate(member_indices):
            # Batch norm updates its statistics on every input, even one excluded from the loss.
            bag_selection = slice(None) if member_mask is None else member_mask[:, member_index]
            if len(mask := layout.mask[bag_selection]):
                standardized = (features[bag_selection] - self.centre[member_index]) / self.scale[
                    member_index
                ]
                logits, scores = self._run_member(
                    member_index, standardized * mask[..., None], mask
                )
                outputs[0, bag_selection, :, column] = logits[:, None]
                outputs[1, bag_selection, :, column] = scores.where(mask[..., None], 0)
        return InstanceOutputs(outputs[0], outputs[1], None)

    def select_instance_scores(
        self, instances: InstanceOutputs, score: Tensor, evidence: Tensor
    ) -> Tensor:
        return instances.mean.mean(2)

    def append_members(self, others: Sequence[Self]) -> None:
        self.centre = torch.cat([ensemble.centre for ensemble in (self, *others)])
        self.scale = torch.cat([ensemble.scale for ensemble in (self, *others)])
        self.members.extend(
            copy.deepcopy(member) for ensemble in others for member in ensemble.members
        )

    def copy_member_state(self, members: slice) -> dict[str, Tensor]:
        state = nn.ModuleDict({"members": self.members[members]}).state_dict()
        state |= {"centre": self.centre[members], "scale": self.scale[members]}
        return {name: values.to("cpu", copy=True) for name, values in state.items()}

    @torch.no_grad()
    def compute_probe_outputs(self) -> list[float]:
        """Return outputs for fixed synthetic bags, which identify the code and the weights."""
        self.eval()
        features = torch.arange(6.0 * self.centre.shape[1]).square().sin().view(2, 3, -1)
        features = features.to(self.centre)
        mask = self.centre.new_ones(2, 3, dtype=torch.bool)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs = [
                self._run_member(member_index, features, mask)
                for member_index in range(len(self.members))
            ]
        return torch.cat([output[..., 0].flatten() for output in outputs[0]]).tolist()

    def compute_training_fingerprint(self) -> list:
        """Return one member's code and settings, and checksums of its outputs and gradients."""
        clone = copy.deepcopy(self).train()
        features = torch.arange(128.0 * self.centre.shape[1]).square().sin().view(2, 64, -1)
        mask = torch.arange(64) < torch.tensor([[64], [40]])
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            outputs = clone.cpu()._run_member(
                0, (features * mask[..., None]).to(self.centre.dtype), mask
            )
            if outputs[0].requires_grad:
                outputs[0].sum().backward()
        gradients = (weight.grad for weight in clone.parameters() if weight.grad is not None)
        checksums = [
            tensor.detach().double().abs().sum().item() for tensor in (*outputs, *gradients)
        ]
        return [checksums, [*map(_describe_module, self.members[0].modules())]]

    def _run_member(
        self, member_index: int, features: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = self.members[member_index](features, mask)
        tensors = outputs if isinstance(outputs, tuple | list) else [outputs]
        actual_shapes = [tuple(getattr(output, "shape", ())) for output in tensors]
        expected_shapes = [(len(mask), self.finding_count), (*mask.shape, self.finding_count)]
        if actual_shapes != expected_shapes:
            raise HeedmapError(
                f"pooling: expected forward to return logits {expected_shapes[0]} and scores "
                f"{expected_shapes[1]} for features of shape {tuple(features.shape)}, "
                f"got {', '.join(map(str, actual_shapes))}."
            )
        return tensors[0].to(self.centre.dtype), tensors[1].to(self.centre.dtype)


def _describe_module(module: nn.Module) -> list:
    """Return a module's scalar attributes, its methods' bytecode, and the constants they read."""
    settings = {**vars(module), "training": None}
    bytecode = []
    for cls in type(module).__mro__:
        if not cls.__module__.startswith("torch."):
            for method in filter(inspect.isfunction, vars(cls).values()):
                variables = inspect.getclosurevars(method)
                settings |= {**vars(cls), **variables.globals, **variables.nonlocals}
                bytecode.append(_describe_code(method.__code__))
    plain_settings = {
        name: value
        for name, value in settings.items()
        if isinstance(value, int | float | str) and not name.startswith("__")
    }
    return [type(module).__name__, plain_settings, bytecode]


def _describe_code(code: CodeType) -> list:
    constants = (
        _describe_code(constant) if isinstance(constant, CodeType) else repr(constant)
        for constant in code.co_consts
    )
    return [code.co_code.hex(), code.co_names, *constants]
