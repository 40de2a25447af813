"""The grammar of a whole reply: thinking, then content or calls. The parser agrees with it on where each part is."""

from jaxinfer.text.grammar import ANY_TEXT, GrammarBuilder
from jaxinfer.text.parsers import harmony
from jaxinfer.text.parsers.call_format import arguments_grammar
from jaxinfer.text.parsers.json_calls import LLAMA
from jaxinfer.text.parsers.reply_spec import END_THINK, ReplySpec, native_call_format
from jaxinfer.text.tokenizer import Tokenizer


def reply_grammar(builder: GrammarBuilder, spec: ReplySpec, answer: str | None) -> str:
    """The expression for a reply whose content matches `answer`, if given. Thinking is unconstrained."""
    if harmony.uses_harmony(builder.tokenizer):
        if spec.starts_in == "content":
            return answer or ANY_TEXT
        return harmony.grammar(builder, None if spec.must_call else answer or ANY_TEXT, spec.functions)
    if not spec.functions:
        return _after_thought(builder, spec, str(answer))

    call_format = native_call_format(builder.tokenizer)
    after_trigger = builder.rule(call_format.grammar(builder, spec.functions, parallel=spec.parallel_calls))
    body = f"{builder.text(call_format.lead)} {builder.text(call_format.trigger)} {after_trigger}"
    if answer and not spec.must_call:
        body = f"{answer} | {body}"
    elif not spec.must_call and call_format.trigger:
        body = f"{ANY_TEXT} | {builder.text_ending_in(call_format.trigger)} {after_trigger}"
    elif not spec.must_call:
        body = rf"/\s*[^{{\s](?s:.*)/ | {after_trigger}"
    call_in_thought = (
        f"{builder.text_ending_in(call_format.lead + call_format.trigger)} {after_trigger}"
        if call_format.ends_thought
        else ""
    )
    return _after_thought(builder, spec, body, call_in_thought)


def answer_may_look_like_call(tokenizer: Tokenizer, spec: ReplySpec) -> bool:
    """Whether the reply may be either text or a call with no tag to tell which. Llama 3's calls have no tag."""
    is_llama = native_call_format(tokenizer) == LLAMA and not harmony.uses_harmony(tokenizer)
    return is_llama and bool(spec.functions) and not spec.must_call


def call_or_other_text(builder: GrammarBuilder, spec: ReplySpec) -> str:
    """A second grammar, for when `answer_may_look_like_call`.

    Content that begins as a call must fit the tool's schema.
    """
    heads = [builder.literal("".join(LLAMA.head(function.name))) for function in spec.functions]
    calls = [
        f'{head} {arguments_grammar(builder, function)} "}}"'
        for head, function in zip(heads, spec.functions, strict=True)
    ]
    other_text = builder.terminal(f"{ANY_TEXT} & ~(({' | '.join(heads)}) {ANY_TEXT})")
    return _after_thought(builder, spec, " | ".join([other_text, *calls]))


def _after_thought(builder: GrammarBuilder, spec: ReplySpec, body: str, call_in_thought: str = "") -> str:
    # Only a token can open a thought, as the lexer could not tell a tag in text from the start of the content.
    opening, closing = builder.tokenizer.thought_tokens or ("", END_THINK)
    body = builder.rule(body)
    if spec.starts_in == "content" or (spec.starts_in == "turn" and not opening):
        return body
    thinking = rf"{builder.text_ending_in(closing)} /\n{{1,2}}/? {body}"
    if call_in_thought:
        call = builder.rule(call_in_thought)  # it is only reasoning text if the thought goes on after it
        thinking = f"{call}* ({thinking} | {call})"
    return thinking if spec.starts_in == "reasoning" else f"{builder.text(opening)} ({thinking}) | {body}"
