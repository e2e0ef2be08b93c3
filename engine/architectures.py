"""An architecture is a choice of options. Its dimensions come from the file's metadata."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """What a file's metadata and tensors leave unsaid."""

    adjacent_pairs: bool = False  # the converter permutes llama's q and k rows, so that RoPE turns neighbours
    gated_attention: bool = False
    deltanet: bool = False
    ffn_norm: str = "ffn_norm"  # the file's name for the norm before the feed-forward part
    post_norms: bool = False
    gelu: bool = False
    scaled_embedding: bool = False
    global_layer_every: int = 0  # the layers between use a sliding window


_LLAMA = Architecture(adjacent_pairs=True)
_QWEN = Architecture()
_QWEN35 = Architecture(gated_attention=True, deltanet=True, ffn_norm="post_attention_norm")

ARCHITECTURES = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3moe": _QWEN,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gemma3": Architecture(post_norms=True, gelu=True, scaled_embedding=True, global_layer_every=6),
}
