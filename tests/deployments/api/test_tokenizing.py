import pytest

from tests.deployments.api.scripted import CHAT, HELLO, ask


@pytest.mark.parametrize("text", ["", "<|im_start|>Привет 🦙", "word " * 5000], ids=len)
async def test_a_text_of_any_length_makes_the_round_trip(http, model, text):
    reply = (await http.post("/tokenize", json={"prompt": text, "return_token_strs": True})).json()
    encoding = model.tokenizer.encode(text)
    counts = {"count": len(encoding), "max_model_len": model.max_context}
    assert reply == counts | {"tokens": encoding.ids, "token_strs": encoding.tokens}
    assert (await http.post("/detokenize", json=reply)).json() == {"prompt": text}


async def test_messages_get_the_tokens_that_a_chat_would_run(http, engine):
    await ask(http, CHAT)
    reply = (await http.post("/tokenize", json={"messages": HELLO})).json()
    assert (reply["tokens"], reply["token_strs"]) == (engine.requests[0].prompt, None)


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "1" * (2**18 + 1)}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [2**70]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1] * (2**18 + 1)}, 400, "tokens"),
        ("/detokenize", {"tokens": [], "model": "other"}, 404, "model"),
    ],
)
async def test_a_bad_field_is_named(http, path, body, status, param):
    response = await http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
