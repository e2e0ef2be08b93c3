"""Writes seeded random weights in the shapes of Qwen3 0.6B and Qwen3.5 0.8B, to time them without a download.

python benchmarks/shaped_models.py --llama-quantize PATH FOLDER
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

W = 1024
COMMON = {"context_length": 32768, "embedding_length": W, "attention.layer_norm_rms_epsilon": 1e-6}
# Both are from the models' published configurations, whose sources are in trace/data/models.toml.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-0.6b": (
        "qwen3",
        {"block_count": 28, "vocab_size": 151936, "feed_forward_length": 3072, "rope.freq_base": 1e6}
        | {"attention.head_count": 16, "attention.head_count_kv": 8}
        | {"attention.key_length": 128, "attention.value_length": 128},
    ),
    "qwen3.5-0.8b": (
        "qwen35",
        {"block_count": 24, "vocab_size": 248320, "feed_forward_length": 3584, "rope.freq_base": 1e7}
        | {"attention.head_count": 8, "attention.head_count_kv": 2, "full_attention_interval": 4}
        | {"attention.key_length": 256, "attention.value_length": 256}
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4}
        | {"ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16, "ssm.inner_size": 2048},
    ),
}


def layer_shapes(header: dict[str, Any], layer: int) -> dict[str, tuple[int, ...]]:
    hybrid, F = "ssm.state_size" in header, header["feed_forward_length"]
    shapes = {"attn_norm": (W,), "post_attention_norm" if hybrid else "ffn_norm": (W,)}
    shapes |= {"ffn_gate": (F, W), "ffn_up": (F, W), "ffn_down": (W, F)}
    if hybrid and (layer + 1) % header["full_attention_interval"]:
        V, inner = header["ssm.time_step_rank"], header["ssm.inner_size"]
        shapes |= {"attn_qkv": (3 * inner, W), "attn_gate": (inner, W), "ssm_out": (W, inner)}
        shapes |= {"ssm_alpha": (V, W), "ssm_beta": (V, W), "ssm_conv1d": (3 * inner, 4), "ssm_norm": (inner // V,)}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | {"ssm_a": (V,), "ssm_dt.bias": (V,)}
    H, K, D = (header[f"attention.{key}"] for key in ("head_count", "head_count_kv", "key_length"))
    shapes |= {"attn_q": ((1 + hybrid) * H * D, W), "attn_k": (K * D, W), "attn_v": (K * D, W)}
    shapes |= {"attn_q_norm": (D,), "attn_k_norm": (D,), "attn_output": (W, H * D)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def tensors(header: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    shapes = {"token_embd.weight": (header["vocab_size"], W), "output_norm.weight": (W,)}
    for layer in range(header["block_count"]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes(header, layer).items()}
    for name, shape in shapes.items():
        uniform = rng.random(shape, np.float32)
        if len(shape) == 1:
            yield name, -uniform if name.endswith("ssm_a") else uniform + 0.5
        else:
            yield name, ((uniform - 0.5) * (3 / shape[1] ** 0.5)).astype(np.float32 if "conv" in name else np.float16)


def write(path: Path, architecture: str, header: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (COMMON | header).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    for name, values in tensors(header):
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Write random models in Qwen's shapes, as Q8_0 and Q4_K_M.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-quantize", required=True)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, (architecture, header) in MODELS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            write(source := Path(scratch, "f16.gguf"), architecture, header)
            for format in ("q8_0", "q4_k_m"):
                partial = Path(scratch, "partial.gguf")
                subprocess.run([options.llama_quantize, source, partial, format], check=True, capture_output=True)
                print(partial.replace(options.folder / f"{name}-shaped-{format}.gguf"))


if __name__ == "__main__":
    main()
