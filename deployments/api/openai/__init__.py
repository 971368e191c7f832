"""OpenAI's chat and completions routes: their bodies, replies and description."""
