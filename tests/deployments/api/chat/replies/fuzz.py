"""What must hold for any text. `python -m tests.deployments.api.chat.replies.fuzz` runs atheris."""

import json
import sys
from functools import cache
from itertools import pairwise
from math import inf

from deployments.api.chat.replies.format import Thinking
from deployments.api.chat.replies.markup import ID, INDEX, KEY, NAME, atoms
from deployments.api.chat.replies.parser import ReplyParser
from tests.deployments.api.chat.models import read

_TYPES = {"s": "string", "n": "integer", "o": "object", "m": ["string", "null"]}
FUNCTIONS = {"f": {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}}, "g": None}
_VALUES = ['{"s": "x"}', "{'s': [1, None]}", "7", "null", "x", '"', "\\", "\\u", *" \n{}[],:'"]


@cache
def ingredients(form):
    """Return a format's markup, whole and in bits, and values: random text would never nest."""
    calls = form.calls
    whole = [*form.markup(with_calls=True), form.turn_end, calls.openings[0] + calls.heads[0]]
    if calls.pairs:
        whole += [text for each in calls.pairs.forms for text in (each.before, each.after)]
    filled = [
        text.translate(str.maketrans({NAME: "f", ID: "abcdefg01", INDEX: "0", KEY: key}))
        for text in whole
        for key in [*_TYPES, "u"]
    ]
    example = calls.example("f", "s", "x")
    starts = [example[:length] for length in range(3, len(example) + 1, 7)]
    with_number = calls.example("f", "n", "775").replace('"775"', "775")
    return sorted({with_number, *filled, *atoms(example), *starts, example, *_VALUES} - {""})


def check_any_cut(form, text, cuts, thinking, held):
    def parts(fragments):
        return read(ReplyParser(form, FUNCTIONS, thinking, held_chars=held), fragments)

    whole = parts([text])
    assert parts(text[start:end] for start, end in pairwise([0, *sorted(cuts), None])) == whole
    assert parts(text) == whole
    if held == inf:  # No call was given out before it was whole.
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


def _main():
    import atheris
    from transformers import AutoTokenizer

    from tests.deployments.api.chat.models import Model
    from tests.resources import MODEL, ROOT

    templater, forms = AutoTokenizer.from_pretrained(MODEL, local_files_only=True), set()
    for path in (ROOT / ".templates").glob("*.jinja"):
        templater.chat_template = path.read_text()
        forms.add(Model(templater).planner.template.form)
    forms = sorted(forms, key=repr)

    def one_input(data):
        source = atheris.FuzzedDataProvider(data)
        form, text = source.PickValueInList(forms), ""
        thinking, held = map(source.PickValueInList, ([*Thinking], [0, 9, inf]))
        cuts = set(source.ConsumeIntListInRange(3, 0, 200))
        while source.remaining_bytes():
            is_markup = source.ConsumeIntInRange(0, 7)
            markup = is_markup and source.PickValueInList(ingredients(form))
            text += markup or source.ConsumeUnicodeNoSurrogates(2)
        check_any_cut(form, text, cuts, thinking, held)

    for name, module in list(sys.modules.items()):
        if name.startswith("deployments.api.chat.replies."):
            for owner in (module, *(v for v in vars(module).values() if isinstance(v, type))):
                for function in vars(owner).values():
                    if getattr(function, "__module__", "") == name and hasattr(
                        function, "__code__"
                    ):
                        atheris.instrument_func(function)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    _main()
