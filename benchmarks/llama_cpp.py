"""llama.cpp's time for a token of a Llama model in Q8_0, through its `llama-bench` program.

That program makes up its tokens, so the file has the model's shapes and weights but no tokenizer.
"""

import json
import shutil
import subprocess
from pathlib import Path

import torch

PROGRAM = shutil.which("llama-bench")


def write(checkpoint: str, path: Path) -> None:
    import gguf
    import transformers  # Not sooner, since the export needs another release of it.

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_seconds(path: Path, length: int, tokens: int) -> float:
    settings = {"m": path, "p": 0, "n": tokens, "d": length, "r": 2, "t": torch.get_num_threads()}
    flags = [word for flag, value in settings.items() for word in (f"-{flag}", str(value))]
    done = subprocess.run([PROGRAM, *flags, "-o", "json"], capture_output=True, check=True)
    return 1 / json.loads(done.stdout)[0]["avg_ts"]
