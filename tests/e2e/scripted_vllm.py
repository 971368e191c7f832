"""The same on vLLM. Its CPU runner takes no logits processor from outside, so a worker adds one."""

from vllm_torchcpu.worker import TorchCpuWorker  # isort: skip (it patches torch, so it is first)

from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from tests.e2e.scripted_replies import tokens_for


class Scripts(LogitsProcessor):
    def __init__(self, states):
        self._states, self._tokens = states, {}

    def add_request(self, req_idx, sampling_params):
        self._tokens[req_idx] = tokens_for(sampling_params.seed)
        return True

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            step = int(ctx.pos[row]) + 1 - int(self._states.prompt_len[slot])
            if step >= 0:
                logits[row, self._tokens.get(slot, [])[step : step + 1]] += 1000
        return logits


class ScriptedWorker(TorchCpuWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        sampler = self.model_runner.sampler
        sampler.logits_processors.append(Scripts(sampler.req_states))
