"""A server in this process, whose tiny model is steered to write given replies.

A grammar forces each reply's tokens. Everything else is real: the prompt, the cache, the parser and the protocol.
"""

import contextlib
import threading
from typing import NamedTuple
from unittest import mock

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.request import Request
from jaxinfer.server.access import Access
from jaxinfer.server.app import Service, create_app
from jaxinfer.server.limits import ServerLimits
from jaxinfer.server.process import Server, bind, listen
from jaxinfer.text.constraint import SLOW_MASK_S, Constraint, TokenRules
from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.parsers.reply_check import ReplyCheck


class Exchange(NamedTuple):
    conversation: object  # or a completion's prompt
    request: Request

    @property
    def prompt_ids(self):
        return self.request.tokens[: self.request.prompt_length]


class SteeredServer:
    """`script` maps a conversation to the text of its reply. If it gives None, the model writes what it will."""

    def __init__(self, llm, script=lambda _: None, names=("m",), port=0):
        self.llm = llm
        self.script = script
        self.exchanges = []
        service = Service(dict.fromkeys(names, llm), ServerLimits(4 * 10**6, 64, 1, llm.context_length, 10**6), {})
        with mock.patch("signal.signal"):
            self._server = Server(create_app(service, Access()), service, drain_s=1)
        self._socket = bind("127.0.0.1", port)
        self.url = listen(self._socket)
        self.root = self.url.removesuffix("/v1")

    @property
    def last_prompt(self):
        return self.llm.tokenizer.decode(self.exchanges[-1].prompt_ids, skip_special_tokens=False)

    @contextlib.contextmanager
    def running(self):
        make_requests = InputProcessor.requests

        def make_steered_requests(inputs, prompt, *arguments):
            requests = make_requests(inputs, prompt, *arguments)
            if inputs is self.llm.engine.inputs:
                self._steer(prompt, requests[0])
            return requests

        thread = threading.Thread(target=self._server.run, args=[[self._socket]])
        with mock.patch.object(InputProcessor, "requests", make_steered_requests):
            thread.start()
            try:
                yield self
            finally:
                self._server.should_exit = True
                thread.join()

    def _steer(self, prompt, request):
        self.exchanges.append(Exchange(prompt, request))
        if (text := self.script(prompt)) is None:
            return
        tokenizer = self.llm.tokenizer
        vocabulary = self.llm.engine.inputs.constraints.warm_up()
        tokens = " ".join(f"<[{token}]>" for token in tokenizer.encode(text, add_special_tokens=False))
        rules = TokenRules(vocabulary, vocabulary.everything, [], ReplyCheck(), request.reply, SLOW_MASK_S)
        request.constraint = Constraint(rules, [vocabulary.matcher(GrammarBuilder(tokenizer), tokens)])
