"""Compiles a large grammar in a process of its own first.

llguidance recurses once for each link in a chain of references or rules, so a long chain overflows the stack, which
kills the process. Some expressions take it minutes. A short grammar can do neither, and needs no trial.
"""

import subprocess
import sys

from jaxinfer.errors import RequestError

_LONGEST_SAFE = 8000  # characters
_SECONDS = 20

# With half the usual stack, so that whatever passes here has stack to spare.
_PROGRAM = """
import sys, threading, llguidance

def compile(grammar):
    llguidance.LLMatcher.validate_grammar(grammar)
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()

threading.stack_size(4 << 20)
threading.Thread(target=compile, args=[sys.stdin.read()]).start()
"""


def check_compiles_safely(grammar: str, description: str) -> None:
    """Raises if compiling the grammar would crash the process or take too long. It does not check validity."""
    if len(grammar) <= _LONGEST_SAFE:
        return
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise RequestError(f"{description} cannot be enforced: it takes over {_SECONDS} s to compile") from None
    except subprocess.CalledProcessError:
        raise RequestError(f"{description} cannot be enforced: its rules or references nest too deeply") from None
