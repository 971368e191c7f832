"""Log-probabilities, under the model's own distribution."""

from collections.abc import Sequence

from torch import Tensor

from deployments.engines.torch_engine.device import download, upload_indices
from deployments.protocol import Logprob


def score(logits: Tensor, tokens: Sequence[int], num_top: int) -> list[Logprob]:
    """Return the log-probability of each row's token, with the row's likeliest."""
    scores = compute_scores(logits, upload_indices(tokens, logits.device), num_top)
    return read_scores(*download(*scores))


def compute_scores(logits: Tensor, tokens: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The half of `score` that runs on the device."""
    logprobs = logits.log_softmax(dim=1)
    top_values, top_tokens = logprobs.topk(min(num_top, logits.shape[1]), dim=1)
    return logprobs.gather(1, tokens[:, None])[:, 0], top_tokens, top_values


def read_scores(own: Tensor, top_tokens: Tensor, top_values: Tensor) -> list[Logprob]:
    rows = zip(own.tolist(), top_tokens.tolist(), top_values.tolist(), strict=True)
    return [Logprob(value, list(zip(ids, values, strict=True))) for value, ids, values in rows]
