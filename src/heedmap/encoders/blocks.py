"""Finds the transformer blocks of a model of any class."""

import re

from torch import nn

_ATTENTION_PATTERN = re.compile("attn|attention", re.IGNORECASE)


def find_block_stacks(model: nn.Module) -> list[dict[str, nn.Module]]:
    """Return each stack (such as a ViT, a text tower or a head) as blocks by qualified name.

    A block is a module whose name ends in an index, and that contains attention but no other block.
    Blocks whose names differ only in their indices form one stack.
    """
    modules_by_name = dict(model.named_modules())
    candidate_names = {
        _get_indexed_ancestor(name)
        for name, module in modules_by_name.items()
        if _ATTENTION_PATTERN.search(name.rpartition(".")[2] + type(module).__name__)
    } - {""}
    container_names = {_get_indexed_ancestor(name) for name in candidate_names}
    stacks: dict[str, dict[str, nn.Module]] = {}
    for name, module in modules_by_name.items():
        if name in candidate_names and name not in container_names:
            stacks.setdefault(re.sub(r"\d+", "", name), {})[name] = module
    return list(stacks.values())


def _get_indexed_ancestor(qualified_name: str) -> str:
    """Return the name of the nearest ancestor that ends in a digit, or "" if there is none."""
    match = re.match(r"(.*\d)\.", qualified_name)
    return match[1] if match else ""
