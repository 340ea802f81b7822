"""vLLM's and SGLang's layers: each server's own kernel and launcher, in the order in which it calls them."""

import abc
import functools
import itertools
import logging
import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl

from benchmarks import peers
from benchmarks.moe.layers import FP8_BLOCK, Call, Layer
from benchmarks.moe.stand_ins import Picks, activate, add_picks, pick_and_sort, quantise
from tiletune.compat.direct_launch import HOPPER, launcher_for
from tiletune.core.servers.configs import shortlist

Config = dict[str, Any]
Operand = tuple[torch.Tensor, torch.Tensor | None]
"""Values, and their scales if they are fp8."""

_KEYS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
# For shapes that have no file: by token count, what the servers' H200 files give for shapes like them.
_PROMISING = {
    1: [(16, 64, 64, 1, 4, 5), (16, 32, 128, 1, 4, 5), (16, 32, 256, 1, 4, 4), (16, 128, 128, 1, 4, 5)],
    32: [(16, 64, 128, 1, 4, 3), (16, 64, 128, 1, 4, 5), (16, 128, 128, 1, 8, 3)],
    512: [(32, 128, 128, 1, 8, 3), (32, 64, 128, 1, 4, 3), (64, 128, 64, 1, 4, 3), (128, 256, 64, 1, 8, 4)],
    8192: [(128, 256, 64, 16, 8, 4), (128, 256, 64, 1, 8, 4), (128, 128, 64, 16, 8, 3)],
}
_OTHER_FORMATS = dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False)
_COMPUTE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass
class ServerLayer(abc.ABC):
    layer: Layer

    @abc.abstractmethod
    def sort(self, logits: torch.Tensor) -> Picks: ...

    @abc.abstractmethod
    def first_product(self, x: Operand, picks: Picks) -> torch.Tensor:
        """[rows, 2 * width], or [rows, width] if the activation is fused in."""

    @abc.abstractmethod
    def second_product(self, activated: Operand, picks: Picks) -> torch.Tensor:
        """[tokens, topk, hidden], weighted."""

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        picks = self.sort(logits)
        return add_picks(self.second_product(self._activated(picks), picks))

    def products_alone(self) -> Call:
        """The sort, the activation and quantising are done beforehand, and the result is left unsummed."""
        sorts, x = {id(logits): self.sort(logits) for logits in self.layer.logits}, self._input()
        activated = {key: self._activated(picks) for key, picks in sorts.items()}

        def call(logits: torch.Tensor) -> torch.Tensor:
            first = self.first_product(x, picks := sorts[id(logits)])
            return self.second_product((first, None) if self._is_activated(first) else activated[id(logits)], picks)

        return call

    def _settings(self) -> dict[str, Any]:
        dtype, block_shape = _format_of(self.layer)
        fp8 = {"use_fp8_w8a8": bool(dtype), "block_shape": block_shape}
        return {"compute_type": _COMPUTE_TYPES[self.layer.x.dtype], **fp8, **_OTHER_FORMATS}

    def _input(self) -> Operand:
        return quantise(self.layer.x, activates=False) if _is_fp8(self.layer) else (self.layer.x, None)

    def _activated(self, picks: Picks) -> Operand:
        first = self.first_product(self._input(), picks)
        if _is_fp8(self.layer):
            return quantise(first, activates=True)
        return first if self._is_activated(first) else activate(first), None

    def _is_activated(self, first: torch.Tensor) -> bool:
        return first.shape[1] == self.layer.model.width


@dataclass
class VllmLayer(ServerLayer):
    config: Config

    def sort(self, logits: torch.Tensor) -> Picks:
        model = self.layer.model
        # vLLM's own rule for giving each pick a tile.
        is_sparse = 4 * len(logits) * model.topk <= model.experts
        return pick_and_sort(logits, model.topk, self.config["BLOCK_SIZE_M"], sort=not is_sparse)

    def first_product(self, x: Operand, picks: Picks) -> torch.Tensor:
        weights = self.layer.weights
        return self._multiply(x, (weights.w1, weights.w1_scale), picks, second=False).flatten(0, 1)

    def second_product(self, activated: Operand, picks: Picks) -> torch.Tensor:
        return self._multiply(activated, (self.layer.weights.w2, self.layer.weights.w2_scale), picks, second=True)

    def _multiply(self, a: Operand, b: Operand, picks: Picks, second: bool) -> torch.Tensor:
        c, topk = self.layer.x.new_empty(*picks.ids.shape, b[0].shape[1]), 1 if second else self.layer.model.topk
        tensors = a[0], b[0], c, a[1], b[1], picks.weights, picks.slots, picks.tile_experts, picks.padded_length
        _vllm().invoke_fused_moe_triton_kernel(*tensors, second, topk, self.config, **self._settings())
        return c


@dataclass
class SglangLayer(ServerLayer):
    up: Config
    down: Config
    """Each may have USE_TMA, as in SGLang's files. They have the same BLOCK_SIZE_M."""
    fused: bool

    def sort(self, logits: torch.Tensor) -> Picks:
        return pick_and_sort(logits, self.layer.model.topk, self.up["BLOCK_SIZE_M"])

    def first_product(self, x: Operand, picks: Picks) -> torch.Tensor:
        layer, in_sorted_order = self.layer, self.down.get("USE_TMA", False)
        rows = len(picks.slots) if in_sorted_order else picks.ids.numel()
        c = layer.x.new_empty(rows, layer.model.width * (1 if self.fused else 2))
        w1 = layer.weights.interleaved if self.fused else layer.weights.w1, layer.weights.w1_scale
        options = {"mul_routed_weight": False, "c_sorted": in_sorted_order, "fuse_swiglu": self.fused}
        return self._multiply(x, w1, c, picks, self.up, top_k=layer.model.topk, **options)

    def second_product(self, activated: Operand, picks: Picks) -> torch.Tensor:
        c, weights = self.layer.x.new_empty(*picks.ids.shape, self.layer.model.hidden), self.layer.weights
        options = {"mul_routed_weight": True, "a_use_tma": self.down.get("USE_TMA", False)}
        return self._multiply(activated, (weights.w2, weights.w2_scale), c, picks, self.down, top_k=1, **options)

    def _multiply(
        self, a: Operand, b: Operand, c: torch.Tensor, picks: Picks, config: Config, **options: Any
    ) -> torch.Tensor:
        config = dict(config)
        options |= {"b_use_tma": config.pop("USE_TMA", False), "filter_expert": False, **self._settings()}
        invoke = _sglang_kernels(c.device).invoke_fused_moe_kernel
        invoke(a[0], b[0], None, c, a[1], b[1], None, *picks, config=config, **options)
        return c


def _is_fp8(layer: Layer) -> bool:
    return layer.model.weights == "fp8_block"


def _format_of(layer: Layer) -> tuple[str | None, list[int] | None]:
    return ("fp8_w8a8", [FP8_BLOCK, FP8_BLOCK]) if _is_fp8(layer) else (None, None)


def vllm_candidates(layer: Layer) -> dict[str, Call]:
    """In fp8, where some shipped configs are far from the best, others are tried beside them."""
    model, (dtype, block_shape) = layer.model, _format_of(layer)
    found: dict[str, Call] = {_spell(config): VllmLayer(layer, config) for config in _promising(layer)}
    if file := _vllm().get_moe_configs(model.experts, model.width, dtype, *block_shape or ()):
        shipped = _nearest(file, layer.tokens)
        return {f"shipped {_spell(shipped)}": VllmLayer(layer, shipped), **(found if dtype else {})}
    sizes = layer.tokens, model.experts, model.width, model.hidden, model.topk
    default = _vllm().get_default_config(*sizes, dtype, block_shape)
    return {f"default {_spell(default)}": VllmLayer(layer, default), **found}


def sglang_candidates(layer: Layer) -> dict[str, Call]:
    """Its activation apart and fused, and then fused with TMA in the second product and in both. It fuses no fp8."""
    model, loader, found = layer.model, _sglang_configs(), {}
    dtype, block_shape = _format_of(layer)
    key = model.experts, model.width, dtype, *(block_shape or ())

    def add(origin: str, up: Config, down: Config, fused: bool) -> None:
        name = f"{origin}{'fused' if fused else 'plain'} {_spell(up)}, then {_spell(down)}"
        found[name] = SglangLayer(layer, up, down, fused)

    if file := loader.get_moe_configs(*key):
        up = _nearest(file, layer.tokens)
        down = _nearest(loader.get_moe_configs(*key, down_moe=True) or file, layer.tokens)
        pairs = [("shipped ", up, down | {"BLOCK_SIZE_M": up["BLOCK_SIZE_M"]})]
        pairs += [("", config, config) for config in _promising(layer) if dtype]
    else:
        default = loader.get_default_config(
            layer.tokens, model.experts, model.width, model.hidden, model.topk, dtype, False, block_shape
        )
        add("default ", default, default, fused=False)
        # A `_down` file gives the second product a config of its own, on the same sort.
        every_pair = itertools.product(_promising(layer), repeat=2)
        pairs = [("", up, down) for up, down in every_pair if up["BLOCK_SIZE_M"] == down["BLOCK_SIZE_M"]]
    tma = {"USE_TMA": True}
    for origin, up, down in pairs:
        add(origin, up, down, fused=False)
        for up_extra, down_extra in ({}, {}), ({}, tma), (tma, tma):
            add(origin, up | up_extra, down | down_extra, fused=not dtype)
    return found


def _nearest(file: dict[int, Config], tokens: int) -> Config:
    """Both servers' rule."""
    return file[min(file, key=lambda count: abs(count - tokens))]


def _promising(layer: Layer) -> list[Config]:
    if _is_fp8(layer):
        return shortlist(layer.model._asdict() | {"tokens": layer.tokens, "local_share": 1})
    nearest = min(_PROMISING, key=lambda count: abs(math.log(count / layer.tokens)))
    return [dict(zip(_KEYS, values, strict=True)) for values in _PROMISING[nearest]]


def _spell(config: Config) -> str:
    return "/".join(str(config[key]) for key in _KEYS if key in config) + (" TMA" if config.get("USE_TMA") else "")


@functools.cache
def _vllm() -> ModuleType:
    names = {
        "tl": tl,
        "triton": triton,
        "envs.VLLM_BATCH_INVARIANT": False,
        "envs.VLLM_TUNED_CONFIG_FOLDER": None,
        "current_platform.is_rocm.return_value": False,
        "get_device_name_as_file_name.return_value": "NVIDIA_H200",
        "current_platform.is_cuda.return_value": True,
        "current_platform.is_device_capability_family.return_value": True,
        "enable_swap_ab": peers.load_alone("vllm_moe/utils.py", "vllm", {"tl": tl, "triton": triton}).enable_swap_ab,
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
    }
    return peers.load_alone("vllm_moe/fused_moe.py", "vllm", names)


@functools.cache
def _sglang_kernels(device: torch.device) -> ModuleType:
    has_pdl = launcher_for(device).arch >= HOPPER.value
    names = {
        "is_arch_support_pdl": lambda: has_pdl,
        "silu_approx_f32": peers.load_alone("sglang_moe/numerics.py", "sglang", {}).silu_approx_f32,
        "ue8m0_to_fp32": None,
        "is_cuda.return_value": True,
        "is_hip.return_value": False,
        "is_sm90_supported.return_value": True,
        "is_batch_invariant_mode_enabled.return_value": False,
        "get_moe_padding_size.return_value": 0,
    }
    return peers.load_alone("sglang_moe/kernels.py", "sglang", names)


@functools.cache
def _sglang_configs() -> ModuleType:
    names = {
        "get_exec.return_value.deterministic.enable_deterministic_inference": False,
        "get_device_name.return_value": "NVIDIA H200",
        "is_hip.return_value": False,
        "is_xpu.return_value": False,
    }
    module = peers.load_alone("sglang_moe/config.py", "sglang", names)
    module.logger.setLevel(logging.ERROR)  # It warns of each missing file.
    return module
