"""Fill in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

from jaxinfer.errors import RequestError
from jaxinfer.text.tokenizer import Tokenizer

# Each family's tokens before the prefix, before the suffix, and before the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, OLMo, Phi-4, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# Besides a model's end tokens, these end the middle: the end of a document, padding, and the start of another file.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<EOT>", "\u2581<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<|file_sep|>", "<|file_separator|>"),
)


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str, *, add_special_tokens: bool = True) -> list[int]:
    """The prompt's token ids. A control token's spelling in the prefix or the suffix is plain text."""
    added = tokenizer.added
    markers = next((markers for markers in _MARKERS if added.keys() >= set(markers)), None)
    if markers is None:
        raise RequestError("suffix needs a model with fill-in-the-middle tokens, and this model has none")
    before_prefix, before_suffix, before_middle = (added[marker] for marker in markers)
    reserved = [*markers, *(ending for ending in _ENDINGS if ending in added)]
    start = tokenizer.encode("", add_special_tokens=add_special_tokens)[:1]
    prefix_ids = tokenizer.encode_content(prefix, reserved)
    suffix_ids = tokenizer.encode_content(suffix, reserved)
    return [*start, before_prefix, *prefix_ids, before_suffix, *suffix_ids, before_middle]


def infill_end_tokens(tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.added[ending] for ending in _ENDINGS if ending in tokenizer.added]
