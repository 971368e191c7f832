"""The text side of a chat: its prompt, the grammar of its reply, and the parts of that reply."""
