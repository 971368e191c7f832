"""What transformers makes of a model in float32: the real one, or another with its tokenizer."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.resources import MODEL

torch.set_num_threads(1)  # More only spin when servers share the cores.

TEXTS = [
    "The lighthouse keeper climbed the stairs every evening, counted the ships in the bay, wrote "
    "their names in a green book, and then, before he lit the lamp, he",
    "def merge_sorted(left, right):\n    '''Merge two sorted lists into one.'''\n    merged = []\n"
    "    while left and right:\n",
    "Three things that every gardener should know about tomatoes:",
]


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@cache
def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder or MODEL, dtype=torch.float32).eval()


def model(folder=None):
    return _load(folder)


@cache
@torch.inference_mode()
def greedy(text, count, folder=None):
    """Return a text's tokens, and the `count` tokens that follow them."""
    prompt = tokenizer().encode(text)
    output = model(folder).generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return prompt, output[0, len(prompt) :].tolist()


@torch.inference_mode()
def logprobs(tokens, folder=None):
    return model(folder)(torch.tensor([tokens])).logits[0].log_softmax(dim=1)


@torch.inference_mode()
def penalised(prompt, count, repetition_penalty=1.0, presence_penalty=0, frequency_penalty=0):
    def openai_penalties(tokens, logits):
        counts = torch.bincount(tokens[0, len(prompt) :], minlength=logits.shape[1])
        return logits - presence_penalty * (counts > 0) - frequency_penalty * counts

    output = model().generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        repetition_penalty=repetition_penalty,
        logits_processor=[openai_penalties],
    )
    return output[0, len(prompt) :].tolist()
