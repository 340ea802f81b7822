"""Tiny random models of the real transformers, against its `eager` experts. `make test-transformers` runs these."""

import contextlib
import copy
import importlib
import json
import logging
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.in_process import tiletune_json
from tiletune.core.errors import TiletuneError
from tiletune.integrations.models import describe_model, rank_shapes
from tiletune.integrations.transformers import experts as backend
from tiletune.integrations.transformers import register
from tiletune.kernels.moe import registered

# transformers imports a package `kernels`, which the checkout's folder of that name would hide.
sys.path.sort(key=lambda folder: Path(folder).resolve() == Path(__file__).resolve().parents[2])
transformers = pytest.importorskip("transformers")
moe = pytest.importorskip("transformers.integrations.moe")

COMMON = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "dtype": "float32",
}  # fmt: skip
ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
GROUPED = {**ROUTED, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
LATENT_ATTENTION = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {**ROUTED, "num_experts": 4},
    "qwen2_moe": {**ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 24},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 3},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "swiglu_limit": 1.5},
    "glm4_moe": GROUPED,
    "deepseek_v3": GROUPED | LATENT_ATTENTION,
    "nemotron_h": {
        **ROUTED, "n_routed_experts": 4, "layers_block_type": ["moe"], "moe_latent_size": 16,
        "moe_shared_expert_intermediate_size": 16, "use_cache": False,
    },
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16, "head_dim": 16,
        "global_head_dim": 16, "hidden_size_per_layer_input": 0,
    },
}  # fmt: skip


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The shape of each launch of our layer."""
    register()
    torch.compiler.reset()
    monkeypatch.setattr(backend, "_logged", set())
    shapes, launch = [], registered.launch

    def spy(tunable, shape, *words, **options):
        shapes.append(shape)
        return launch(tunable, shape, *words, **options)

    monkeypatch.setattr(registered, "launch", spy)
    return shapes


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.WARNING)
    return lambda: [each.getMessage() for each in caplog.records if each.name == backend.log.name]


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(COMMON | MODELS[family] | changes))


def model_of(family, device, **changes):
    model = transformers.AutoModelForCausalLM.from_config(
        config_of(family, **changes), experts_implementation="tiletune"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.to(device).eval()


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "has_gate"))


def tokens(device, count=5):
    return torch.randint(2, 64, (2, count), device=device)


@contextlib.contextmanager
def using(model, implementation):
    model.set_experts_implementation(implementation)
    yield model
    model.set_experts_implementation("tiletune")


def step(model, ids, forward=None):
    """The logits, and each parameter's gradient."""
    model.zero_grad()
    output = (model if forward is None else forward)(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: each.grad for name, each in model.named_parameters()}


def assert_same_step(model, ids, forward=None, reference="eager"):
    found = step(model, ids, forward)
    with using(model, reference):
        torch.testing.assert_close(found, step(model, ids), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_a_model_gives_eagers_logits_and_gradients_on_the_shapes_that_tune_lists(
    family, device, launched, logged, tmp_path
):
    model = model_of(family, device)
    assert_same_step(model, tokens(device))
    model.config.save_pretrained(tmp_path)
    words = "--model", tmp_path, "--tokens", 10, "--framework", "transformers", "--dry-run"
    assert [each["shape"] for each in tiletune_json("tune", *words)["shapes"]] == launched
    assert logged() == []


def test_generate_gives_eagers_tokens_from_a_saved_model(device, launched, tmp_path):
    model_of("qwen3_moe", device).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="tiletune").to(device)
    ids = tokens(device)[:1]
    found = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert [shape["tokens"] for shape in launched] == [5, 1, 1]
    with using(model, "eager"):
        assert torch.equal(found, model.generate(ids, max_new_tokens=3, do_sample=False))


@pytest.mark.gpu
def test_generate_replays_our_layer_in_cuda_graphs(device, launched):
    model, ids = model_of("qwen3_moe", device), tokens(device)
    found = model.generate(ids, max_new_tokens=12, do_sample=False, cache_implementation="static")
    assert 2 <= len(launched) < 12
    with using(model, "eager"):
        assert torch.equal(found, model.generate(ids, max_new_tokens=12, do_sample=False))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h", "gemma4_text"])
def test_a_model_compiles_to_one_graph_that_runs_our_layer(family, device, launched):
    model = model_of(family, device)
    assert_same_step(model, tokens(device), torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert len(launched) == 1


def test_training_with_checkpoints_gives_eagers_gradients(device, launched):
    model = model_of("mixtral", device).train()
    model.gradient_checkpointing_enable()
    assert_same_step(model, tokens(device))
    assert len(launched) == 2


def call(experts, device, dtype=torch.float32, count=6):
    picks = torch.rand(count, 4, device=device).topk(2)
    return torch.randn(count, experts.config.hidden_size, device=device, dtype=dtype), picks.indices, picks.values


@torch.no_grad()
def test_a_compiled_module_follows_changes_to_its_activation(device, launched, logged):
    experts = experts_of(model_of("gpt_oss", device))
    compiled, inputs = torch.compile(experts, fullgraph=True, backend="aot_eager"), call(experts, device)
    for limit in (1.5, 0.5, 0.25, -1.0):
        experts.limit = limit
        expected = moe.batched_mm_experts_forward(experts, *inputs)
        torch.testing.assert_close(compiled(*inputs), expected, atol=1e-4, rtol=1e-4)
    assert (len(launched), len(logged())) == (3, 1)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_autocast_chooses_the_dtype_of_the_products(weights, device, launched):
    experts = experts_of(model_of("gpt_oss", device))
    inputs = call(experts, device)
    exact = moe.batched_mm_experts_forward(experts, *inputs)
    with torch.autocast(device.type, torch.float16):
        found = experts.to(weights)(*inputs)
    found.sum().backward()
    assert (launched[0]["dtype"], found.dtype, experts.down_proj.grad.dtype) == ("float16", torch.float32, weights)
    assert (found - exact).norm() < 4e-3 * exact.norm()


def test_a_rank_skips_the_picks_of_other_ranks(device, launched):
    whole = experts_of(model_of("gpt_oss", device))
    (x, ids, gates), total = call(whole, device), 0
    for rank in range(2):
        part = copy.deepcopy(whole)
        part.num_experts, part._is_expert_parallel = 2, True
        for name, parameter in whole.named_parameters():
            setattr(part, name, torch.nn.Parameter(parameter[2 * rank : 2 * rank + 2]))
        total = total + part(x, torch.where(ids // 2 == rank, ids % 2, 2), gates)
    torch.testing.assert_close(total, moe.batched_mm_experts_forward(whole, x, ids, gates), atol=1e-4, rtol=1e-4)
    (shape,) = rank_shapes(describe_model(whole.config.to_dict()), "transformers", ep=2).shapes
    assert launched == [shape | {"tokens": 6, "dtype": "float32"}] * 2


def test_no_tokens_give_no_rows(device):
    experts = experts_of(model_of("mixtral", device))
    assert experts(*call(experts, device, count=0)).shape == (0, 32)


class CappedSiLU(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x).clamp(max=0.5)


class Doubled(torch.Tensor):
    """Its memory holds half of its values, as a quantised tensor's holds something else."""

    def __getitem__(self, index):
        return 2 * self.as_subclass(torch.Tensor)[index]


def with_hook(experts):
    experts.act_fn.register_forward_hook(lambda module, inputs, output: output + 1)


CHANGES = {
    "exact gelu": lambda experts: setattr(experts, "act_fn", torch.nn.GELU()),
    "subclass": lambda experts: setattr(experts, "act_fn", CappedSiLU()),
    "forward": lambda experts: setattr(experts.act_fn, "forward", torch.tanh),
    "hook": with_hook,
    "float64": lambda experts: experts.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_the_layer_cannot_run_goes_to_transformers_with_one_line(change, device, launched, logged):
    model, ids = model_of("mixtral", device, num_hidden_layers=2), tokens(device)
    model(ids)
    launched.clear()
    for layer in model.model.layers:
        CHANGES[change](layer.mlp.experts)
    assert_same_step(model.double() if change == "float64" else model, ids)
    (line,) = logged()
    assert (launched, "leaves MixtralExperts to transformers' own code" in line) == ([], True)


@pytest.mark.parametrize("change", ["exact gelu", "subclass", "forward", "hook"])
def test_a_compiled_model_falls_back_without_breaking_its_graph(change, device, launched, logged):
    model = model_of("mixtral", device)
    CHANGES[change](experts_of(model))
    assert_same_step(model, tokens(device), torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert (launched, len(logged())) == ([], 1)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("repository", "launches"), [("kernels-community/activation", 1), ("someone/activation", 0)])
def test_only_transformers_own_downloaded_activation_is_taken_for_silu(
    repository, launches, is_compiled, device, launched
):
    loader = pytest.importorskip("kernels._internals.layer.layer")

    class Downloaded(torch.nn.Module):
        def forward(self, input):
            return torch.nn.functional.silu(input.contiguous())

    model, source = model_of("mixtral", device), loader.LayerRepository(repository, layer_name="Silu", version=2)
    kernels, forward = sys.modules["kernels"], torch.compile(model, fullgraph=True, backend="aot_eager")
    with (
        mock.patch.object(source, "load", return_value=Downloaded),
        mock.patch.dict(loader._CACHED_LAYER, clear=True),
        kernels.use_kernel_mapping({"SiLU": {device.type: source}}, inherit_mapping=False),
    ):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device=device.type)
        assert experts_of(model).act_fn.forward.__func__ is Downloaded.forward
        assert_same_step(model, tokens(device), forward if is_compiled else model)
        assert len(launched) == launches
        experts_of(model).act_fn.forward = torch.tanh
        assert_same_step(model, tokens(device), forward if is_compiled else model)
        assert len(launched) == launches


def test_a_gate_that_is_replaced_counts(device, launched):
    model = model_of("mixtral", device)
    experts_of(model)._apply_gate = lambda x: torch.nn.functional.silu(x[..., ::2]) * x[..., 1::2]
    assert_same_step(model, tokens(device), reference="batched_mm")
    assert len(launched) == 1


def test_the_cpu_is_left_to_transformers_without_the_interpreter(monkeypatch, launched, logged):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert_same_step(model_of("mixtral", "cpu"), tokens("cpu"))
    assert (launched, logged()[0].endswith("as it runs on cpu.")) == ([], True)


def test_weights_of_a_tensor_subclass_are_left_to_transformers(device, launched, logged):
    experts = experts_of(model_of("mixtral", device))
    inputs = call(experts, device)
    expected = 2 * moe.batched_mm_experts_forward(experts, *inputs)
    experts.down_proj = torch.nn.Parameter(experts.down_proj.detach().as_subclass(Doubled))
    forward = backend.backend({"auto": moe.batched_mm_experts_forward, "batched_mm": None})
    torch.testing.assert_close(forward(experts, *inputs), expected)
    assert (launched, logged()[0].endswith("of type Doubled.")) == ([], True)


def test_offloaded_weights_run_in_our_layer_once_they_are_fetched(device, launched):
    accelerate = pytest.importorskip("accelerate")
    model, ids = model_of("mixtral", device), tokens(device)
    with using(model, "eager"):
        expected = model(ids).logits
    accelerate.cpu_offload(model, execution_device=device)
    assert experts_of(model).down_proj.is_meta
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert len(launched) == 1


def quantised_experts(device, width=128, expert_dtype="fp8", **settings):
    """transformers' own module for an fp8 checkpoint, with random weights, and its inputs."""
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    model = model_of("mixtral", "cpu", hidden_size=256, intermediate_size=width)
    settings = transformers.FineGrainedFP8Config(expert_dtype=expert_dtype, **settings)
    fp8.replace_with_fp8_linear(model, quantization_config=settings, pre_quantized=True)
    experts = experts_of(model).to_empty(device=device)
    for name, parameter in experts.named_parameters():
        if "scale" in name:
            drawn = 2.0 ** torch.randint(-6, -3, parameter.shape)
        else:
            drawn = torch.randn(parameter.shape) if expert_dtype == "fp8" else torch.randint(-128, 128, parameter.shape)
        parameter.data.copy_(drawn.to(parameter.dtype))
    gates, ids = torch.rand(3, 4, device=device).topk(2)
    return experts, (torch.randn(3, 256, device=device), ids, gates)


@pytest.mark.parametrize(
    "settings", [{}, {"scale_fmt": "ue8m0"}, {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}], ids=str
)
@torch.no_grad()
def test_a_quantised_model_gives_what_its_dequantised_weights_give(device, launched, logged, settings):
    """transformers' own kernels are downloaded and need a GPU, so its dequantiser and plain loop are the reference."""
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    experts, inputs = quantised_experts(device, **settings)
    found, compiled = experts(*inputs), torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs)
    plain = experts_of(model := model_of("mixtral", device, hidden_size=256, intermediate_size=128))
    for name in "gate_up_proj", "down_proj":
        for expert, stored in enumerate(
            zip(getattr(experts, name), getattr(experts, f"{name}_scale_inv"), strict=True)
        ):
            getattr(plain, name)[expert] = fp8.Fp8Dequantize(None)._dequantize_one(*stored, torch.float32)
    with using(model, "eager"):
        expected = plain(*inputs)
    is_fp4 = "expert_dtype" in settings
    # fp8 rounds the activations too, by up to a sixteenth each.
    assert (found - expected).norm() < (1e-5 if is_fp4 else 2**-4) * expected.norm()
    assert torch.equal(found, compiled)
    assert ([shape["weights"] for shape in launched], logged()) == (["mxfp4" if is_fp4 else "fp8_block"] * 2, [])


@pytest.mark.parametrize(
    ("options", "is_training", "reason"),
    [
        ({}, True, "it needs gradients through quantised weights"),
        ({"width": 200}, False, "its scales are not on whole blocks of 128 by 128"),
        ({"activation_scheme": "static"}, False, "its activations have fixed scales"),
    ],
)
def test_another_fp8_model_goes_to_its_own_default(device, logged, options, is_training, reason):
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    (experts, inputs), default = quantised_experts(device, **options), mock.Mock()
    with mock.patch.dict(type(fp8.ALL_FP8_EXPERTS_FUNCTIONS)._global_mapping, auto=default):
        register()
        with torch.set_grad_enabled(is_training):
            assert experts(*inputs) is default.return_value
    assert logged() == [f"tiletune leaves FP8Experts to transformers' own code, as {reason}."]


def test_a_family_that_takes_no_backend_gets_one_line(logged):
    sizes = COMMON | {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 16}
    config = transformers.Llama4TextConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**COMMON), experts_implementation="tiletune")
    type("Subclass", (transformers.MixtralForCausalLM,), {})(config_of("mixtral", experts_implementation="tiletune"))
    assert logged() == []
    line = "tiletune leaves the experts of llama4_text to transformers' own code, as that family takes no backend."
    transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tiletune")
    assert logged() == [line]
    backend._logged.clear()
    model.set_experts_implementation("tiletune")
    assert logged() == [line, line]


@pytest.mark.skipif("dots3_note" not in transformers.CONFIG_MAPPING, reason="this transformers lacks the family")
def test_a_model_whose_layers_differ_in_their_experts_is_built(logged):
    with torch.device("meta"):
        transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model("dots3_note"), experts_implementation="tiletune"
        )
    assert logged() == []


@pytest.mark.skipif(not hasattr(transformers.PreTrainedConfig, "per_layer_config"), reason="it has no such configs")
def test_sizes_that_transformers_saves_for_single_layers_are_read():
    config = config_of("qwen3_moe", num_hidden_layers=3, per_layer_config={1: {"moe_intermediate_size": 24}})
    assert [layer.width for layer in describe_model(json.loads(config.to_json_string())).layers] == [16, 24]


def test_mxfp4_weights_get_a_line_unless_they_are_dequantised(logged):
    model_of("gpt_oss", "cpu", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert logged() == []
    model_of("gpt_oss", "cpu", quantization_config=transformers.Mxfp4Config())
    assert logged() == ["tiletune leaves the experts of gpt_oss to transformers' own code, as their weights are MXFP4."]


def test_a_changed_interface_is_an_error(monkeypatch):
    monkeypatch.setattr(moe, "use_experts_implementation", lambda experts_class, has_router_scale: None)
    with pytest.raises(TiletuneError, match="unknown option has_router_scale"):
        register()
    monkeypatch.setitem(type(moe.ALL_EXPERTS_FUNCTIONS)._global_mapping, "grouped_mm", lambda self, x, routing: None)
    with pytest.raises(TiletuneError, match=r"calls its experts with \(self, x, routing\)"):
        register()
