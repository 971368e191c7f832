"""The real model as a GGUF file, with nothing beside it."""

import json

from tokenizers import Tokenizer

from benchmarks.server import serve_run
from tests.tiny_gguf import write_gguf

SCHEMA = {
    "type": "object",
    "properties": {"is_true": {"type": "boolean"}},
    "required": ["is_true"],
    "additionalProperties": False,
}


def test_a_split_gguf_file_is_served(model_dir, tmp_path):
    write_gguf(tmp_path / "smol.gguf", model_dir, "Q8_0", split_max_tensors=200)
    path = tmp_path / "smol-00002-of-00002.gguf"
    environment = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with serve_run(environment, model=path, replicas=1, kv_cache_tokens=1024) as server:

        def ask(**options):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            return server.openai.chat.completions.create(
                model=str(path), messages=messages, temperature=0, max_tokens=60, **options
            )

        [choice] = ask().choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        again = ask(response_format=shape)
        assert list(json.loads(again.choices[0].message.content)) == ["is_true"]
        assert ask().usage.prompt_tokens_details.cached_tokens >= 16
        text = "It costs $1234.<|im_end|>"
        own = Tokenizer.from_file(str(model_dir / "tokenizer.json")).encode(text).ids
        assert server.http.post("/tokenize", json={"prompt": text}).json()["tokens"] == own
        assert "Q8_0, from GGUF" in server.log
