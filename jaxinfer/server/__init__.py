"""An HTTP server with OpenAI's API. It needs the `serve` extra."""
