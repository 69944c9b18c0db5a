"""Small random checkpoints, written by transformers."""

import copy
import json

import peft
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 64

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,  # puts frequencies in each of the three bands
}
_GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    },
}
FAMILIES = {
    "llama3": ("llama", {}),
    "llama3.1": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "llama3.2": ("llama", {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 4}),
    "gemma3": ("gemma3_text", _GEMMA),
}


def save_random(folder, family="llama3", shard="1GB", kind=transformers.AutoModelForCausalLM, vision=False, **options):
    """Saves a random model and returns it in PyTorch. Norms and biases are random too, so that a mix-up shows."""
    model_type, quirks = FAMILIES[family]
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | copy.deepcopy(quirks) | options)
    if vision:
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Gemma3Config(text_config=config, vision_config=tower | {"image_size": 32})
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def save_lora(model, folder, dtype=torch.float32, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options)
    peft.get_peft_model(copy.deepcopy(model), config).to(dtype).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def torch_label_probs(model, prefix, utterance, suffix, keep, labels):
    """Returns the labels' probabilities under one mask, from one whole PyTorch pass with no KV cache."""
    ids = torch.tensor([[*prefix, *utterance, *suffix]])
    visible = torch.tensor([[1] * len(prefix) + [int(kept) for kept in keep] + [1] * len(suffix)])
    with torch.no_grad():
        logits = model(ids, attention_mask=visible, position_ids=torch.arange(ids.shape[1])[None]).logits
    return logits[0, -1, list(labels)].softmax(-1).numpy()


def save_embedder(folder, words):
    """Saves a random BERT with a tokenizer of whole `words`, and returns both as transformers has them."""
    vocab = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(vocab), max_position_embeddings=12, **sizes))
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        weight.normal_(1.0 if "Norm.weight" in name else 0.0, 0.2)
    tokenizer = transformers.BertTokenizer(vocab=vocab)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
