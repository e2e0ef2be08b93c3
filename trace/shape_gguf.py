"""A model's shape, read from the metadata and tensor table of a GGUF file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, Protocol

from .errors import TraceError
from .shape import Matrix, ModelShape, Storage


class StoredTensor(Protocol):
    """An entry in the tensor table."""

    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...  # in numpy's order: outputs before inputs
    @property
    def nbytes(self) -> int: ...


# Where a matrix lives when it has no tensor of its own name.
_ELSEWHERE = {
    "attn_q": ("attn_qkv",),
    "attn_k": ("attn_qkv",),
    "attn_v": ("attn_qkv",),
    "attn_q_gate": ("attn_q", "attn_qkv"),
    "attn_output": ("attn_out",),
    "attn_qkv": ("attn_qkv_gate", "ssm_in"),
    "attn_gate": ("attn_qkv_gate", "ssm_in"),
    "ssm_alpha": ("ssm_beta_alpha", "ssm_ba"),
    "ssm_beta": ("ssm_beta_alpha", "ssm_ba"),
    "ffn_gate": ("ffn_up",),
    "ffn_gate_exps": ("ffn_gate_up_exps",),
    "ffn_up_exps": ("ffn_gate_up_exps",),
    "router": ("ffn_gate_inp",),
    "ffn_gate_inp_shexp": ("ffn_gate_inp",),  # a shared expert without a gate is charged one row too many
    "eh_proj": ("nextn.eh_proj",),
}
# Every nth layer sees the whole context. Most files leave this to be known from the architecture.
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2, "gptoss": 2, "cohere2": 4}


def read_shape(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], name: str) -> ModelShape:
    name = name or str(metadata.get("general.name", "model"))
    try:
        shape = _dimensions(metadata, tensors, name)
        return _with_storage(shape, tensors)
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
        fault = f"it has no {error.args[0]}" if isinstance(error, KeyError) else str(error)
        raise TraceError(
            f"Can't work out the shape of {name} ({metadata.get('general.architecture')}): {fault}. The formulas "
            "cover text models built from attention, Gated DeltaNet, dense and expert layers."
        ) from error


def _dimensions(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], name: str) -> ModelShape:
    architecture = str(metadata["general.architecture"])
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}

    def count(key: str, default: int | None = None) -> int:
        value = settings[key] if default is None else settings.get(key, default)
        return int(max(value)) if _is_list(value) else int(value)

    def scales(key: str) -> bool:
        return settings.get(key, 1.0) not in (0.0, 1.0)

    blocks = count("block_count")
    layers = blocks - count("nextn_predict_layers", 0)
    if not 0 < layers <= len(tensors):
        raise ValueError(f"it declares {layers} layers and holds {len(tensors)} tensors")
    kinds = _layer_kinds(settings, architecture, layers)
    attention = f"blk.{len(kinds) - len(kinds.lstrip('D'))}."  # the first layer with attention
    last = f"blk.{layers - 1}."

    def outputs(key: str) -> int:
        return int(tensors[key].shape[-2]) if key in tensors else 0

    width, heads = count("embedding_length"), count("attention.head_count")
    kv_heads = count("attention.head_count_kv", heads)
    head_size = count("attention.key_length", width // heads)
    queries = outputs(attention + "attn_q.weight") or outputs(attention + "attn_qkv.weight") - 2 * kv_heads * head_size
    ffn = int(tensors["blk.0.ffn_down.weight"].shape[-1]) if "blk.0.ffn_down.weight" in tensors else 0
    gated = not ffn or "blk.0.ffn_gate.weight" in tensors or outputs("blk.0.ffn_up.weight") == 2 * ffn
    has_experts = last + "ffn_down_exps.weight" in tensors
    value_heads = count("ssm.time_step_rank") if "D" in kinds else 0
    is_gemma = architecture.startswith("gemma")
    return ModelShape(
        name=name,
        architecture=architecture,
        layer_kinds=kinds,
        width=width,
        vocab=int(tensors["token_embd.weight"].shape[0]),
        max_context=count("context_length", 2048),
        tied="output.weight" not in tensors,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rope_size=0 if "position_embd.weight" in tensors else count("rope.dimension_count", head_size),
        window=count("attention.sliding_window") if "S" in kinds else 0,
        attention_gate=queries == 2 * heads * head_size,
        qk_norm=attention + "attn_q_norm.weight" in tensors,
        delta_key_heads=count("ssm.group_count") if value_heads else 0,
        delta_value_heads=value_heads,
        delta_key_size=count("ssm.state_size") if value_heads else 0,
        delta_value_size=count("ssm.inner_size") // value_heads if value_heads else 0,
        conv_length=count("ssm.conv_kernel") if value_heads else 0,
        ffn=ffn,
        activation="gelu" if not gated else "geglu" if is_gemma else "swiglu",
        experts=count("expert_count") if has_experts else 0,
        active_experts=count("expert_used_count") if has_experts else 0,
        expert_ffn=int(tensors[last + "ffn_down_exps.weight"].shape[-1]) if has_experts else 0,
        shared_ffn=outputs(last + "ffn_up_shexp.weight"),
        dense_layers=sum(f"blk.{i}.ffn_down_exps.weight" not in tensors for i in range(layers)) if has_experts else 0,
        post_norms=last + "post_ffw_norm.weight" in tensors,
        embedding_scale=is_gemma or scales("embedding_scale"),
        residual_scale=scales("residual_scale"),
        logit_scale=scales("logit_scale"),
        mtp=blocks > layers and f"blk.{layers}.nextn.eh_proj.weight" in tensors,  # fine-tunes often drop the block
        file_bytes=sum(int(tensor.nbytes) for tensor in tensors.values()),
        source="its GGUF header",
    )


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _layer_kinds(settings: Mapping[str, Any], architecture: str, layers: int) -> str:
    def every(period: int, other: str) -> str:
        return "".join("A" if (layer + 1) % period == 0 else other for layer in range(layers))

    def where(flags: Any, kind: str) -> str:
        return "".join(kind if flags[layer] else "A" for layer in range(layers))

    if "attention.recurrent_layers" in settings:
        return where(settings["attention.recurrent_layers"], "D")
    if "ssm.state_size" in settings:
        kv_heads: Any = settings.get("attention.head_count_kv")
        if _is_list(kv_heads) and min(kv_heads) == 0:
            return where([count == 0 for count in kv_heads], "D")
        return every(int(settings.get("full_attention_interval", 4)), "D")
    pattern = settings.get("attention.sliding_window_pattern", FULL_ATTENTION_EVERY.get(architecture))
    if pattern is None or not settings.get("attention.sliding_window"):
        return "A" * layers
    return where(pattern, "S") if _is_list(pattern) else every(int(pattern), "S")


def _storage(tensor: StoredTensor) -> Storage:
    return Storage(str(tensor.format), 8 * int(tensor.nbytes) / prod(map(int, tensor.shape)))


def _home(matrix: Matrix, tensors: Mapping[str, StoredTensor]) -> str:
    """The name, without ".weight", of the tensor that holds a matrix."""
    homes = [matrix._replace(name=name).key for name in (matrix.name, *_ELSEWHERE.get(matrix.name, ()))]
    for home in homes:
        if f"{home}.weight" in tensors:
            return home
    raise KeyError(f"{matrix.key}.weight")


def _with_storage(shape: ModelShape, tensors: Mapping[str, StoredTensor]) -> ModelShape:
    storage, biases, claimed = {}, {}, Counter[str]()
    for matrix in shape.matrices():
        home = _home(matrix, tensors)
        storage[matrix.key] = _storage(tensors[f"{home}.weight"])
        if matrix.name != "ffn_gate_inp_shexp":
            claimed[home] += matrix.parameters
        if f"{home}.bias" in tensors and matrix.copies == 1 and matrix.name != "router":
            biases[matrix.name] = True
    for home, parameters in claimed.items():
        if parameters != prod(map(int, tensors[f"{home}.weight"].shape)):
            raise ValueError(f"the size of {home}.weight doesn't follow from its settings")
    if shape.mtp:  # the block may bring its own copies of these
        for name, own in (("token_embd", "embed_tokens"), ("output", "shared_head_head")):
            if (key := f"blk.{shape.layers}.nextn.{own}.weight") in tensors:
                storage[f"blk.{shape.layers}.{name}"] = _storage(tensors[key])

    bytes_by_format = Counter[str]()
    for home in claimed:
        bytes_by_format[str(tensors[f"{home}.weight"].format)] += int(tensors[f"{home}.weight"].nbytes)
    main = [name for name, size in bytes_by_format.most_common() if size >= 0.05 * bytes_by_format.total()]
    return replace(shape, storage=storage, biases=tuple(biases), quant="+".join(main))
