"""Models from transformers and timm, unmodified, in bfloat16 and with random weights. Each gives (model, kwargs)."""

import functools

import torch


def llama(**changes):
    """The sizes of Llama 3.2 1B."""
    import transformers

    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }
    config = transformers.LlamaConfig(**sizes | changes, max_position_embeddings=4096, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval().bfloat16()


def gpt2(**changes):
    """By default the smallest, of 124M weights. It has no dropout."""
    import transformers

    off = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**off, **changes))


def tokens(model, *shape):
    return torch.randint(model.config.vocab_size, shape)


def llama_prefill():
    model = llama()
    return model, {"input_ids": tokens(model, 1, 2048), "use_cache": False, "logits_to_keep": 1}


def llama_decode():
    """One token after a prompt of 512. The cache has room for 512 calls."""
    import transformers

    model = llama()
    cache = {"past_key_values": transformers.StaticCache(model.config, max_cache_len=1024), "use_cache": True}
    model(tokens(model, 1, 512), **cache)
    return model, {"input_ids": tokens(model, 1, 1), **cache}


def bert(batch, length=384):
    import transformers

    model = transformers.BertModel(transformers.BertConfig()).eval().bfloat16()
    lengths = torch.randint(length // 2, length, (batch, 1))
    return model, {"input_ids": tokens(model, batch, length), "attention_mask": (torch.arange(length) < lengths).long()}


def image_model(name, batch, side=224, **changes):
    import timm

    model = timm.create_model(name, **changes).eval()
    for path, layer in model.named_modules():  # a residual branch that starts at zero would hide its errors
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.4, 0.8)
        elif path and torch.is_tensor(getattr(layer, "gamma", None)):
            layer.gamma.uniform_(0.1, 0.3)
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    return model.to(**layout), {"x": torch.randn(batch, 3, side, side).to(**layout)}


def with_labels(model, batch, length):
    ids = tokens(model, batch, length)
    return model.train().bfloat16(), {"input_ids": ids, "labels": ids, "use_cache": False}


def llama_train(small=False, layers=16):
    if not small:
        return with_labels(llama(num_hidden_layers=layers), 4, 2048)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return with_labels(
        llama(hidden_size=128, intermediate_size=256, num_hidden_layers=2, vocab_size=320, **heads), 2, 24
    )


def gpt2_train(small=False, layers=12):
    if not small:
        return with_labels(gpt2(n_layer=layers), 8, 1024)
    return with_labels(gpt2(n_embd=128, n_layer=2, n_head=2, vocab_size=321), 2, 24)


def resnet50_train(small=False):
    smaller = {"batch": 4, "side": 64, "layers": (1, 1, 1, 1), "channels": (8, 16, 16, 32), "num_classes": 16}
    model, inputs = image_model("resnet50", **smaller if small else {"batch": 64})
    for name, weight in model.named_parameters():  # with larger branches, eager's own gradients are all rounding
        if name.endswith("bn3.weight"):
            weight.uniform_(0.05, 0.15)
    return model.train(), inputs | {"labels": torch.randint(model.num_classes, inputs["x"].shape[:1])}


WORKLOADS = {
    "llama_prefill": llama_prefill,
    "llama_decode": llama_decode,
    "bert_b1": functools.partial(bert, 1),
    "bert_b32": functools.partial(bert, 32),
    "vit_b64": functools.partial(image_model, "vit_base_patch16_224", 64),
    "resnet50_b1": functools.partial(image_model, "resnet50", 1),
    "resnet50_b64": functools.partial(image_model, "resnet50", 64),
    "convnext_b64": functools.partial(image_model, "convnext_tiny", 64),
}


@torch.no_grad()
def build(name):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return WORKLOADS[name]()
