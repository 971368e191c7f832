"""From a step's logits to each request's next tokens."""
