"""The HTTP server, in OpenAI's and Anthropic's protocols. Only `options` and `listening` import without its extra."""
