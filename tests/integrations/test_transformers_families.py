"""What `--model` reads of each family, against the real transformers. `make test-transformers` runs these."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

from tiletune.core.errors import BadInput
from tiletune.integrations.models import describe_model
from tiletune.integrations.models.families import FAMILIES, REFUSED
from tiletune.integrations.transformers.activations import activation_of

# transformers imports a package `kernels`, which the checkout's folder of that name would hide.
sys.path.sort(key=lambda folder: Path(folder).resolve() == Path(__file__).resolve().parents[2])
transformers = pytest.importorskip("transformers")


def families_with_experts():
    files = sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"))
    return [file.parent.name for file in files if "\n@use_experts_implementation" in file.read_text()]


def language_config(folder):
    """The whole config with its class's defaults, and that of its language model. Sizes without one get a value."""
    classes = vars(importlib.import_module(f"transformers.models.{folder}.configuration_{folder}")).values()
    wanted = {"inkling": "inkling_mm_model"}.get(folder, folder)
    whole = next(each for each in classes if getattr(each, "model_type", None) == wanted)()
    text = getattr(whole, "thinker_config", whole).get_text_config()
    sizes = {"num_experts": 8, "n_routed_experts": 8, "moe_intermediate_size": 48}
    for name, value in (sizes | {"num_experts_per_tok": 2, "top_k_experts": 2, "enable_moe_block": True}).items():
        if not getattr(text, name, True) or (name == "num_experts" and getattr(text, name, 0) == 1):
            setattr(text, name, value)
    return whole, text


@pytest.mark.parametrize("folder", families_with_experts())
def test_every_family_is_read_as_transformers_builds_it(folder):
    whole, text = language_config(folder)
    classes = vars(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")).values()
    kind = next(each for each in classes if isinstance(each, type) and hasattr(each, "_apply_gate"))
    extra = {"bailing_hybrid": [0], "step3p7": [0], "ernie4_5_vl_moe": [1536]}.get(folder, [])
    with torch.device("meta"):
        experts = kind(text, *extra)
    activation, saved = activation_of(experts, torch.bfloat16), json.loads(whole.to_json_string())
    if folder in REFUSED:
        assert activation is None or experts.has_post_expert_norm
        with pytest.raises(BadInput, match="cannot run"):
            describe_model(saved)
        return
    model = describe_model(saved)
    count, hidden, width = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
    topk = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or text.moe_topk
    assert model.layers[0] == (hidden, width, count, topk, activation.name)
    assert (model.family.transposed, model.notes) == (experts.is_transposed, [])


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.defaults])
def test_the_sizes_that_a_nested_config_may_leave_out_are_its_classs(name):
    whole, _ = language_config(name)
    (layer,) = describe_model(json.loads(whole.to_json_string())).layers
    assert layer[:4] == FAMILIES[name].defaults
