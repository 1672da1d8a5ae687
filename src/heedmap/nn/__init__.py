"""Probabilistic smooth attention as plain torch modules, for use in any training loop."""

from heedmap.nn.abmil import ProbSmoothABMIL
from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.graphs import neighbour_graph, neighbour_pairs
from heedmap.nn.head import EvidenceHead
from heedmap.nn.pool import ProbSmoothAttentionPool

__all__ = [
    "BagLayout",
    "EvidenceHead",
    "ProbSmoothABMIL",
    "ProbSmoothAttentionPool",
    "neighbour_graph",
    "neighbour_pairs",
]
