"""Which coordinates of a network are random: single weights, or directions among them."""

from sublace.subsets.block import Block
from sublace.subsets.directions import Eigenbasis, Subspace
from sublace.subsets.rank_one import RankOne
from sublace.subsets.subset import Part, Subset, layer_of

__all__ = ["Block", "Eigenbasis", "Part", "RankOne", "Subset", "Subspace", "layer_of"]
