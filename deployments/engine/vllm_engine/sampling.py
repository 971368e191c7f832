"""A request's fields as vLLM's."""

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from deployments.engine.interface import Request


def sampling_params(request: Request) -> SamplingParams:
    sampling = request.sampling
    return SamplingParams(
        max_tokens=request.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        seed=sampling.seed,
        ignore_eos=True,  # The request lists every token that stops it.
        stop_token_ids=sorted(request.stop_tokens),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={"kv_transfer_params": {"warmslot_id": request.id}},
    )
