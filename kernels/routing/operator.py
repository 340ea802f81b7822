"""The public routing functions."""

import operator

import torch

from tiletune.client.runtime import launch
from tiletune.core.values import Config
from tiletune.kernels import common
from tiletune.kernels.routing.launcher import launch_tables
from tiletune.kernels.routing.outputs import MOST_EXPERTS, ExptData, Routed, assemble
from tiletune.kernels.routing.tuning import MOST_PICKS, MOST_SLOTS, ROUTING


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
    common.check_input("logits", logits)
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape [tokens, experts], not {tuple(logits.shape)}")
    (n_tokens, experts), k, parts = logits.shape, operator.index(n_expts_act), operator.index(simulated_ep)
    _check_sizes(experts, n_tokens * k)
    if not 1 <= k <= min(experts, MOST_PICKS):
        raise ValueError(f"n_expts_act must be from 1 to {min(experts, MOST_PICKS)}, not {k}")
    if parts < 1 or experts % parts:
        raise ValueError(f"simulated_ep must divide the {experts} experts, but is {parts}")
    if expt_indx is not None:
        _check_integers("expt_indx", expt_indx, (n_tokens, k))
        common.check_same_device("expt_indx", expt_indx, logits.device)
        expt_indx = expt_indx.contiguous()
    if isinstance(n_rows, torch.Tensor):
        if n_rows.numel() != 1 or n_rows.dtype != torch.int32:
            raise ValueError(f"n_rows must hold one int32, not shape {tuple(n_rows.shape)} of dtype {n_rows.dtype}")
        common.check_same_device("n_rows", n_rows, logits.device)
    elif n_rows is not None and (n_rows := operator.index(n_rows)) < 0:
        raise ValueError(f"n_rows must be at least 0, not {n_rows}")

    with common.on_device_of(logits):
        if n_tokens == 0:
            hist = logits.new_zeros(experts // parts, dtype=torch.int32)
            return assemble(logits.new_empty(0), hist.new_empty(0), hist.new_empty(0), k, launch_tables(hist, 0))
        dtype, sm_first = common.DTYPE_NAMES[logits.dtype], bool(sm_first)
        shape = {"tokens": n_tokens, "experts": experts, "topk": k, "dtype": dtype, "sm_first": sm_first}
        routed: Routed = launch(ROUTING, shape, logits.device, config, logits, k, sm_first, expt_indx, parts, n_rows)
    return routed


def compute_expt_data(expt_hist: torch.Tensor | None, n_expts_tot: int, n_gates: int) -> ExptData:
    """The tables for a histogram of at most `n_gates` slots."""
    if expt_hist is None:
        return ExptData(None, None, None, None)
    _check_sizes(n_expts_tot, n_gates)
    _check_integers("expt_hist", expt_hist, (n_expts_tot,))
    common.check_launchable("expt_hist", expt_hist)
    with common.on_device_of(expt_hist):
        return launch_tables(expt_hist.int().contiguous(), n_gates)


def _check_sizes(experts: int, n_slots: int) -> None:
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"the number of experts must be from 1 to {MOST_EXPERTS}, not {experts}")
    if n_slots > MOST_SLOTS:
        raise ValueError(f"the number of slots (tokens times picks) must be at most {MOST_SLOTS}, not {n_slots}")


def _check_integers(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must have an integer dtype, not {tensor.dtype}")
