"""Small embedding models and rerankers, written by transformers and sentence-transformers themselves."""

import string

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
CONTEXT = 600  # more than a pass holds
TEXTS = ["a", "the Quick brown fox", "", "jumps over " * 9, "x y z", "pack my box with five dozen jugs " * 18]

_SHAPE = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}
# The special tokens, and where they go around a text and around a pair.
_TEMPLATES = {
    "bert": (["[CLS]", "[PAD]", "[SEP]"], "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "xlm-roberta": (["<s>", "<pad>", "</s>"], "<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": (["<|im_start|>", "<pad>", "<|endoftext|>"], "$A <|endoftext|>", "$A $B <|endoftext|>"),
}
_TEMPLATES["roberta"] = _TEMPLATES["xlm-roberta"]
_TEMPLATES["gpt_oss"] = _TEMPLATES["qwen3"]
_SETTINGS = {
    "xlm-roberta": {"type_vocab_size": 1, "max_position_embeddings": CONTEXT + 2, "layer_norm_eps": 1e-5},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 40, "tie_word_embeddings": False},
    "gpt_oss": {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 20, "num_local_experts": 4},
}
_SETTINGS["roberta"] = _SETTINGS["xlm-roberta"] | {"hidden_act": "gelu_new"}
_SETTINGS["gpt_oss"] |= {"num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}


def write_transformer(folder, family, labels=None):
    """With `labels`, it is a model for sequence classification. Its tokenizer has a token for each character."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, processors

    special, single, pair = _TEMPLATES[family]
    symbols = [*special, *string.ascii_letters, *string.punctuation, " "]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.add_special_tokens(special)
    ids = [(token, index) for index, token in enumerate(special)]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    names = {"bos_token": special[0], "pad_token": special[1], "eos_token": special[2]}
    options = {"model_input_names": inputs, "model_max_length": CONTEXT}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names, **options).save_pretrained(folder)

    settings = _SHAPE | {"vocab_size": len(symbols), "max_position_embeddings": CONTEXT, "pad_token_id": 1}
    settings |= _SETTINGS.get(family, {}) | ({"num_labels": labels} if labels else {})
    config = transformers.AutoConfig.for_model(family, **settings, initializer_range=0.15)
    torch.manual_seed(0)
    model = (transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel).from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.uniform_(*((0.5, 1.5) if name.lower().endswith("norm.weight") else (-0.3, 0.3)))
    model.save_pretrained(folder)
    return folder


def write_embedder(folder, family, pooling="mean", *, dense=False, include_prompt=True, **options):
    """Returns the `SentenceTransformer`, as it is loaded from the folder. `options` go to its constructor."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [modules.Transformer(str(write_transformer(folder / "transformer", family)))]
    layers.append(modules.Pooling(_SHAPE["hidden_size"], pooling, include_prompt=include_prompt))
    if dense:
        layers.append(modules.Dense(layers[1].get_embedding_dimension(), 50))
        layers.append(modules.Dense(50, 40, bias=False, activation_function=None))
        layers.append(modules.Normalize())
    SentenceTransformer(modules=layers, device="cpu", **options).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def cosines(left, right):
    return np.sum(left * right, axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)
