"""The OpenAI API: text in and out, over any engine."""
