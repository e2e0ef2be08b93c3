"""An architecture is a choice of options. Its dimensions come from the file's metadata."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import EngineError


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


class Config:
    """A model's settings, read from its header and checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.name = str(metadata.get("general.architecture"))
        if self.name not in ARCHITECTURES:
            raise EngineError(
                f"The architecture {self.name!r} is not supported. These are: {', '.join(ARCHITECTURES)}."
            )
        self.architecture = ARCHITECTURES[self.name]
        self.layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        self.width = self.count("embedding_length")
        self.context = self.count("context_length")
        self.heads = self.count("attention.head_count")
        self.kv_heads = self.count("attention.head_count_kv", self.heads)
        self.head_size = self.count("attention.key_length", max(1, self.width // self.heads))
        self.rope_size = self.count("rope.dimension_count", self.head_size)
        self.epsilon = self.number("attention.layer_norm_rms_epsilon")
        self.experts = self.count("expert_count", 0)
        self.chosen_experts = self.count("expert_used_count") if self.experts else 0
        for holds, fault in (
            (self.layers > 0, "it has no layers"),
            (self.heads % self.kv_heads == 0, "its query heads don't divide evenly among its key-value heads"),
            (self.rope_size <= self.head_size and self.rope_size % 2 == 0, "its RoPE size doesn't fit its heads"),
            (self.count("attention.value_length", self.head_size) == self.head_size, "keys and values differ in size"),
            (self.chosen_experts <= self.experts, "it uses more experts than it has"),
            (not self.number("final_logit_softcapping", 0), "it caps its logits"),
        ):
            if not holds:
                raise EngineError(f"This {self.name} model can't be run: {fault}.")

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.name}.{key}", default)

    def number(self, key: str, default: float | None = None) -> float:
        """A setting above zero. Files write zero for one that is unset."""
        value = self.get(key)
        if isinstance(value, list | np.ndarray):  # one for each layer, with 0 where it doesn't apply
            distinct = set(value) - {0}
            if len(distinct) > 1:
                raise EngineError(f"{self.name}.{key} differs from layer to layer, which is not supported.")
            value = distinct.pop() if distinct else None
        if not value and default is not None:
            return default
        if not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
            found = "missing" if value is None else f"{value!r}, not a positive number"
            raise EngineError(f"The file's {self.name}.{key} is {found}. Download or convert the model again.")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self.number(key, default))

    def _for_layer(self, key: str, layer: int) -> Any:
        values = self.get(key)
        return values[layer] if isinstance(values, list | np.ndarray) and layer < len(values) else None

    def is_deltanet(self, layer: int) -> bool:
        if not self.architecture.deltanet or layer >= self.layers:
            return False
        if (recurrent := self._for_layer("attention.recurrent_layers", layer)) is not None:
            return bool(recurrent)
        kv_heads = self.get("attention.head_count_kv")
        if isinstance(kv_heads, list | np.ndarray) and 0 in kv_heads:
            return self._for_layer("attention.head_count_kv", layer) == 0
        return (layer + 1) % self.count("full_attention_interval", 4) != 0

    def window(self, layer: int) -> int | None:
        if not self.architecture.global_layer_every:
            return None
        sliding = self._for_layer("attention.sliding_window_pattern", layer)
        if sliding is None:
            every = self.count("attention.sliding_window_pattern", self.architecture.global_layer_every)
            sliding = (layer + 1) % every != 0
        return (self.count("attention.sliding_window", 0) or None) if sliding else None

    @property
    def score_scale(self) -> float:
        # Gemma 3 27B alone scales by width / heads, and only its depth gives it away.
        size = self.width / self.heads if (self.name, self.layers) == ("gemma3", 62) else self.head_size
        return self.number("attention.scale", size**-0.5)
