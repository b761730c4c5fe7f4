"""Small models from transformers, unmodified."""

import pytest
import torch
import transformers

import autotune

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 96}


@torch.no_grad()
def test_bert_is_tuned_and_gated(device, launched, tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval().to(device, torch.bfloat16)
    options = {"trials": 1, "library": False, "study": tmp_path / "study.db"}
    fast = torch.compile(model, backend="autotune", options=options)
    for length in (7, 3):
        ids, mask = torch.randint(96, (2, 8), device=device), torch.arange(8, device=device).expand(2, 8) < length
        got, wanted = (each(input_ids=ids, attention_mask=mask.long()) for each in (fast, model))
        assert type(got) is type(wanted)
        torch.testing.assert_close(dict(got), dict(wanted), atol=5e-2, rtol=5e-2)
    [run] = autotune.show(study=options["study"])["models"]
    assert not run["failures"] and not run["rejected"] and launched["reduce"]
    assert all(part["reason"] is None for part in run["parts"] if {"linear", "layer_norm"} & {*part["ops"]})
    assert any(path.startswith("encoder.layer.{0,1}.") for part in run["parts"] for path in part["modules"])


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_gives_eagers_tokens(device, plans, launched, cache):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, initializer_range=0.2)
    model, prompt = transformers.LlamaForCausalLM(config).eval().to(device), torch.randint(96, (1, 5), device=device)
    keywords = {"min_new_tokens": 8, "max_new_tokens": 8, "cache_implementation": cache, "disable_compile": True}
    wanted = model.generate(prompt, **keywords)
    model.compile(backend="autotune")
    assert torch.equal(model.generate(prompt, **keywords), wanted) and len(set(wanted[0, 5:].tolist())) > 2
    assert launched["matmul"] and len(plans) <= 3  # the prompt, the first token, and all others
