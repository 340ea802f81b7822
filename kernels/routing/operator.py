"""The public routing functions."""

import torch

from tiletune.core.values import Config
from tiletune.kernels.routing.outputs import ExptData, Routed, assemble, assemble_expt_data
from tiletune.kernels.routing.registered import make_tables, route
from tiletune.kernels.routing.request import check_integers, check_sizes, logits_request, picks_request
from tiletune.kernels.shared.arguments import whole_number


def routing(
    logits: torch.Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: torch.Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: torch.Tensor | int | None = None,
    *,
    config: Config | None = None,
) -> Routed:
    """Gives each token of `logits` [tokens, experts] its `n_expts_act` best experts, and sorts the picks by expert."""
    request = logits_request(logits, n_expts_act, sm_first, expt_indx, simulated_ep, n_rows)
    return assemble(route(request, config), request.k, request.busiest())


def routing_from_bitmatrix(
    bitmatrix: object,
    expt_scal: torch.Tensor,
    expt_indx: torch.Tensor,
    n_expts_tot: int,
    n_expts_act: int,
    *,
    config: Config | None = None,
) -> Routed:
    """Sorts the picks of a router that chose its own weights and ids, both [tokens, k]. `bitmatrix` is not read."""
    request = picks_request(expt_scal, expt_indx, n_expts_tot, n_expts_act)
    return assemble(route(request, config), request.k, request.busiest())


def compute_expt_data(expt_hist: torch.Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    """The tables for a histogram of at most `n_gates` slots."""
    if expt_hist is None:
        return ExptData(None, None, None, None)
    experts, n_slots = whole_number("n_expts_tot", n_expts_tot), whole_number("n_gates", n_gates)
    check_sizes(experts, n_slots)
    check_integers("expt_hist", expt_hist, (experts,))
    hist = expt_hist.int().contiguous()
    return assemble_expt_data((hist, *make_tables(hist, n_slots)), n_slots, busiest=n_slots)
