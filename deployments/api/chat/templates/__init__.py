"""What a chat template does with a conversation, which we learn by rendering probes."""
