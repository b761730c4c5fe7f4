import torch
from add_rms_norm import AddRMSNorm
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer, LlamaForCausalLM, LlamaRMSNorm


class FusedLayer(LlamaDecoderLayer):
    """Llama's layer, with the addition before its second norm inside that norm."""

    def __init__(self, config, index):
        super().__init__(config, index)
        self.post_attention_layernorm = AddRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x, **keywords):
        attended, _ = self.self_attn(self.input_layernorm(x), **keywords)
        normed, total = self.post_attention_layernorm(attended, x)
        return total + self.mlp(normed)


config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
model.model.layers = torch.nn.ModuleList(FusedLayer(config, index) for index in range(config.num_hidden_layers))
model.to("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)

templates = {AddRMSNorm: {"path": "add_rms_norm.cu", "knobs": {"BLOCK": [64, 128]}}, LlamaRMSNorm: "rms_norm.cu"}
fast = torch.compile(model, backend="autotune", options={"templates": templates, "trials": 2})

tokens = torch.randint(config.vocab_size, (2, 16), device=model.device)
loss = fast(tokens, labels=tokens, use_cache=False).loss  # tunes the forward
loss.backward()  # and the backward
