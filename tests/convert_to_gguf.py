"""Runs llama.cpp's own converter on tiny models, which it would refuse for their tokenizers.

python -m tests.convert_to_gguf CONVERTER_FOLDER FORMAT MODEL_FOLDER...

Each folder gets a model.gguf. This needs a process of its own, since the converter comes with its
own version of the `gguf` package.
"""

import json
import runpy
import sys
from pathlib import Path


def descendants(base):
    return [base, *(each for child in base.__subclasses__() for each in descendants(child))]


def main(converter, format, *folders):
    sys.path[:0] = [converter, f"{converter}/gguf-py"]
    import conversion
    import gguf

    from tests.tiny_gguf import vocabulary

    def write_vocabulary(model):
        for key, value in vocabulary(model.dir_model, model.hparams["vocab_size"]).items():
            model.gguf_writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    for folder in map(Path, folders):
        config = json.loads((folder / "config.json").read_text())
        conversion.get_model_class(config["architectures"][0])  # This imports it.
        for model_class in descendants(conversion.TextModel):
            model_class.set_vocab = write_vocabulary
        size = config.get("text_config", config)["vocab_size"]
        words = {
            "model": {"vocab": [""] * size},
            "added_tokens": [],
        }  # Gemma's converter counts them.
        (tokenizer := folder / "tokenizer.json").write_text(json.dumps(words))
        sys.argv = ["", str(folder), "--outtype", format, "--outfile", str(folder / "model.gguf")]
        sys.argv += ["--no-mtp"] if config["model_type"] == "qwen3_5_moe_text" else []
        runpy.run_path(f"{converter}/convert_hf_to_gguf.py", run_name="__main__")
        tokenizer.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
