"""Mixture-of-experts routing: top-k, weights, and the index tables of a grouped matmul."""

from tiletune.kernels.routing.operator import compute_expt_data, routing, routing_from_bitmatrix
from tiletune.kernels.routing.outputs import ExptData, GatherIndx, RoutingData, ScatterIndx
from tiletune.kernels.routing.reference import compute_expt_data_torch, routing_torch

__all__ = [
    "ExptData",
    "GatherIndx",
    "RoutingData",
    "ScatterIndx",
    "compute_expt_data",
    "compute_expt_data_torch",
    "routing",
    "routing_from_bitmatrix",
    "routing_torch",
]
