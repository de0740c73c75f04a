"""Tiny models and a tokenizer, built with no download."""

import copy
import re

import tokenizers
import torch
import transformers

import packattn.hf  # noqa: F401

VOCABULARY = 128
WINDOW = 5

# Whichever of these a config has, it gets.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim "
    "attention_hidden_size lru_width input_embedding_size output_embedding_size",
    48: "intermediate_size n_inner ffn_dim d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff mlp_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    8: "head_dim d_head kv_channels qk_nope_head_dim qk_rope_head_dim rotary_dim global_head_dim "
    "hidden_size_per_layer_input swa_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim ssm_state_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    12: "v_head_dim",
    256: "max_position_embeddings n_positions",
    WINDOW: "sliding_window",
    2 * WINDOW: "local_attention",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOWER_SIZES = {
    "depth": 1,
    "out_hidden_size": 32,
    "projection_dim": 32,
    "entity_vocab_size": 8,
    "vision_vocab_size": VOCABULARY,
}
_RANDOM = re.compile("drop|jitter|noise")
_HAS_AXES = re.compile(
    "(qwen.*(vl|omni)|glm4v|glm_ocr|glm_image|paddleocr|ernie4_5_vl|cosmos3).*text"
)
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 16, "num_key_value_heads": 4}
_SPECIAL = {
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "distilbert": {"dim": 32, "hidden_dim": 48},
    "dots1": {"n_shared_experts": 1},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "reformer": {"axial_pos_embds": False, "is_decoder": True, "attn_layers": ["local"] * 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"layers_block_type": ["hybrid", "linear_attention"] * 2},
    "zamba2": _ZAMBA | {"chunk_size": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def config(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    return _shrink(default, _SPECIAL.get(model_type, {}) | changes)


def whole_config(model_type, more=lambda _: {}):
    """With small image and audio towers too, and no dropout. `more` adds to each sub-config."""
    default = transformers.AutoConfig.for_model(model_type)
    return _shrink(default, _SPECIAL.get(model_type, {}), lambda x: _for_training(x) | more(x))


def _for_training(default):
    known = default.to_dict()
    values = {name: size for name, size in _TOWER_SIZES.items() if type(known.get(name)) is int}
    values |= {name: 0.0 for name, x in known.items() if _RANDOM.search(name) and type(x) is float}
    rope = known.get("rope_parameters") or {}
    if "mrope_section" in rope or _HAS_AXES.search(default.model_type):
        values["rope_parameters"] = rope | {
            "mrope_section": [1, 1, 2],
            "partial_rotary_factor": 1.0,
        }
    return values


def _shrink(default, changes, more=lambda _: {}):
    known = default.to_dict()
    values = {name: size for name, size in _SIZE_OF.items() if name in known} | more(default)
    if "qk_rope_head_dim" in known:  # latent attention has no GQA
        values["num_key_value_heads"] = 4
    for name, value in known.items():
        if name.endswith(("layer_types", "block_type")) and isinstance(value, list):
            values[name] = [*dict.fromkeys(value), *value * 4][:4]  # some of each kind
        elif name in default.sub_configs and getattr(default, name) is not None:
            values[name] = _shrink(getattr(default, name), {}, more).to_dict()
    return type(default)(**values | changes)


def model(model_type, attention="packattn", kind="CausalLM", **changes):
    """In evaluation mode, and with the same weights whatever its attention."""
    return build(config(model_type, **changes), attention, kind)


def build(settings, attention, kind="CausalLM"):
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{kind}" if kind else "AutoModel")
    built = auto.from_config(copy.deepcopy(settings), attn_implementation=attention)
    return _perturb(built.float())


def build_class(model_class, settings, attention):
    torch.manual_seed(0)
    built = model_class._from_config(copy.deepcopy(settings), attn_implementation=attention)
    return _perturb(built.float())


def _perturb(built):
    with torch.no_grad():  # large enough that positions matter, and no branch starts at zero
        for parameter in built.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return built.eval()


def documents(lengths=(7, 1, 19, 12)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(5, VOCABULARY, (length,), generator=generator) for length in lengths]


def alone(built, documents, **arguments):
    """The logits of each document run by itself, end to end.

    The mask is given because, without one, Moshi's "eager" is not causal in transformers 5.17.
    """
    rows = [ids[None] for ids in documents]
    outputs = [built(input_ids=x, attention_mask=torch.ones_like(x), **arguments) for x in rows]
    return torch.cat([output.logits[0] for output in outputs])


def gradient(built, loss):
    """Of every parameter, end to end. Reentrant checkpointing allows no `autograd.grad`."""
    built.zero_grad()
    loss.backward()
    parameters = [x for x in built.parameters() if x.requires_grad]
    return torch.cat([(x * 0 if x.grad is None else x.grad).detach().flatten() for x in parameters])


def tokenizer():
    words = ["<pad>", "<unk>", "<end>", "user", "assistant"]
    words += [f"w{index}" for index in range(VOCABULARY - len(words))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<end>",
        chat_template=(
            "{% for message in messages %}{{ message.role }} {{ message.content }} <end> "
            "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
        ),
    )
