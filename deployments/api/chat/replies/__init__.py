"""How a model writes its reasoning, its content and its tool calls, and how we read them."""
