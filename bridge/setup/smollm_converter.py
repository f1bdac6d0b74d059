"""Downloads a SmolLM model and writes it as a GGUF file: `python -m ... NAME DIRECTORY OUTPUT`.

Ollama's own import picks the wrong pre-tokenizer, which doubles the spaces in commands, and its
result is in the server's store, which this user may not be able to write.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np
from numpy.typing import NDArray

from codriver.bridge.setup.offline_models import OFFLINE_MODELS, OfflineModel

METADATA_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def convert_to_gguf(model: OfflineModel, directory: Path, output: Path) -> None:
    config = json.loads((directory / "config.json").read_bytes())
    architecture = gguf.MODEL_ARCH[config["model_type"].upper()]
    tensor_type = gguf.GGMLQuantizationType[model.tensor_type]
    writer = gguf.GGUFWriter(output, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{model.tensor_type}"])
    _add_hyperparameters(writer, config)
    _add_tokenizer(writer, directory, model.pre_tokenizer)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = {
        str(names.get_name(source, try_suffixes=[".weight"])): tensor
        for path in sorted(directory.glob("*.safetensors"))
        for source, tensor in _map_tensors(path)
    }
    types = {
        name: tensor_type if tensor.ndim > 1 else gguf.GGMLQuantizationType.F32
        for name, tensor in tensors.items()
    }
    # The index precedes the data, so that only one tensor at a time is in memory.
    for name, tensor in tensors.items():
        byte_count = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, types[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), byte_count, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    head_counts = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    for name, tensor in tensors.items():
        print(f"converting {name}", flush=True)
        if head_count := head_counts.get(name.split(".")[-2]):
            # llama.cpp rotates adjacent rows, where transformers rotates the two halves.
            halves = tensor.reshape(head_count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        # A bfloat16 is the upper half of a float32.
        values = (tensor.astype(np.uint32) << 16).view(np.float32)
        writer.write_tensor_data(gguf.quantize(values, types[name]))
    writer.close()


def _add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, directory: Path, pre_tokenizer: str) -> None:
    tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    types = {}
    for token in tokenizer["added_tokens"]:
        vocabulary[token["content"]] = token["id"]
        # A CONTROL token is omitted from the output, which would hide `<tool_call>`.
        types[token["content"]] = gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer, quiet=True)


def _map_tensors(path: Path) -> Iterator[tuple[str, NDArray[np.uint16]]]:
    """Memory-maps each tensor. safetensors' own reader needs torch for bfloat16."""
    with path.open("rb") as file:
        index_size = int.from_bytes(file.read(8), "little")
        index = json.loads(file.read(index_size))
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}, not BF16")
        offset = 8 + index_size + entry["data_offsets"][0]
        yield name, np.memmap(path, "<u2", "r", offset, tuple(entry["shape"]))


if __name__ == "__main__":
    offline_model = OFFLINE_MODELS[sys.argv[1]]
    weights_directory, output_path = map(Path, sys.argv[2:])
    for file_name in (*METADATA_FILES, *offline_model.shards):
        huggingface_hub.hf_hub_download(
            offline_model.repository, file_name, local_dir=weights_directory
        )
    convert_to_gguf(offline_model, weights_directory, output_path)
