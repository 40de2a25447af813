"""/tokenize and /detokenize, as vLLM has them."""

from jaxinfer.decode.sequences import check_token_ids
from jaxinfer.engine.input_processor import TOKENIZING, InputProcessor
from jaxinfer.errors import RequestError
from jaxinfer.server.chat_body import ChatMessage, ConversationFields
from jaxinfer.server.fields import Json
from jaxinfer.server.schema import Body, Items


class TokenizeBody(ConversationFields):
    """The body of a request to /tokenize: a prompt, or a chat's fields."""

    prompt: str | None = None
    messages: Items[ChatMessage] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    unsupported = {"chat_template": None}


class DetokenizeBody(Body):
    """The body of a request to /detokenize."""

    tokens: Items[int]


def tokenize(body: TokenizeBody, inputs: InputProcessor) -> Json:
    tokenizer = inputs.tokenizer
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either a prompt or messages")
    if body.prompt is not None:
        with TOKENIZING:
            ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise RequestError("add_special_tokens is not supported with messages, as the chat template adds its own")
    else:
        conversation, _ = inputs.open_pictures(body.conversation())
        with TOKENIZING:
            ids, _ = conversation.encode(tokenizer)
    spellings = (
        [tokenizer.spell(token).decode(errors="backslashreplace") for token in ids] if body.return_token_strs else None
    )
    return {"count": len(ids), "max_model_len": inputs.max_sequence_length, "tokens": ids, "token_strs": spellings}


def detokenize(body: DetokenizeBody, inputs: InputProcessor) -> Json:
    check_token_ids(body.tokens, inputs.unpadded_vocab_size)
    with TOKENIZING:
        return {"prompt": inputs.tokenizer.decode(body.tokens, skip_special_tokens=False)}
