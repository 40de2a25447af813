"""Text to tokens and back: tokenizers, chat templates, the detokenizer and the parsers of replies."""
