"""Models as other people's tools write them: a fixture taken apart, changed and put together again."""

import gguf
import numpy as np
from fixture_models import path_of
from gguf_builder import gguf_bytes

from cutaway import weights


def parts_of(name):
    """Its metadata, and its tensors as name: (shape, type number, bytes)."""
    file = weights.open_gguf(weights.resolve(name) if name == "pocket" else path_of(name))
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("split.")}
    kinds = gguf.GGMLQuantizationType
    return metadata, {key: (t.shape, kinds[t.format].value, t.data.tobytes()) for key, t in file.tensors.items()}


def stored(values, format="F32"):
    kind = gguf.GGMLQuantizationType[format]
    return np.shape(values), kind.value, gguf.quantize(np.asarray(values, np.float32), kind).tobytes()


def model_bytes(metadata, tensors, **options):
    return gguf_bytes(metadata, [(name, *rest) for name, rest in tensors.items()], **options)


def edited(path, name, settings=(), metadata=(), tensors=(), **options):
    """Write a changed copy. `settings` get the architecture's prefix, and None removes a key or a tensor."""
    old_metadata, old_tensors = parts_of(name)
    prefixed = {f"{old_metadata['general.architecture']}.{key}": value for key, value in dict(settings).items()}
    parts = (old_metadata | prefixed | dict(metadata), old_tensors | dict(tensors))
    path.write_bytes(model_bytes(*({k: v for k, v in part.items() if v is not None} for part in parts), **options))
    return path


def odd_model(rng):
    """A sound model of random weights, with sizes that no vector length divides."""
    architecture = str(rng.choice(["llama", "qwen2", "qwen3moe", "gemma3", "qwen35", "qwen35moe"]))
    format = str(rng.choice(["F32", "F16", "Q8_0", "Q4_0"]))
    unit, pick = 32 if format[0] == "Q" else int(rng.choice([1, 7])), lambda most: int(rng.integers(1, most + 1))
    (D, group), K, W, F = [(6, 1), (18, 3)][pick(2) - 1], pick(3), unit * (1 + pick(3)), unit * pick(5)
    H, E, J, A, B, L = K * group, pick(5), pick(2), pick(9), pick(40), int(rng.choice([1, 4]))
    V, vocabulary, hybrid = J * pick(3), 4 + pick(70), architecture.startswith("qwen35")
    settings = {"block_count": 2, "context_length": 700, "embedding_length": W, "full_attention_interval": 2}
    settings |= {"attention.head_count": H, "attention.head_count_kv": K, "attention.key_length": D}
    settings |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.dimension_count": 2 * pick(D // 2)}
    shapes = {"token_embd": (vocabulary, W), "output_norm": (W,)}
    layer = {"attn_norm": (W,), "post_attention_norm" if hybrid else "ffn_norm": (W,)}
    if "moe" in architecture:
        settings |= {"expert_count": E, "expert_used_count": pick(E), "expert_feed_forward_length": F}
        layer |= {"ffn_gate_inp": (E, W), "ffn_gate_exps": (E, F, W), "ffn_up_exps": (E, F, W)}
        layer |= {"ffn_down_exps": (E, W, F)}
    else:
        layer |= {"ffn_gate": (F, W), "ffn_up": (F, W), "ffn_down": (W, F)}
    if architecture == "gemma3":
        settings |= {"attention.sliding_window": pick(50), "attention.sliding_window_pattern": 2}
        layer |= {"post_attention_norm": (W,), "post_ffw_norm": (W,)}
    first = second = {"attn_q": (H * D * (1 + hybrid), W), "attn_k": (K * D, W), "attn_v": (K * D, W)}
    second["attn_output"] = (W, H * D)
    if hybrid:
        C = 2 * J * A + V * B
        settings |= {"ssm.group_count": J, "ssm.state_size": A, "ssm.time_step_rank": V}
        settings |= {"ssm.inner_size": V * B, "ssm.conv_kernel": L}
        first = {"attn_qkv": (C, W), "attn_gate": (V * B, W), "ssm_alpha": (V, W), "ssm_beta": (V, W)}
        first |= {"ssm_conv1d": (C, L), "ssm_norm": (B,), "ssm_out": (W, V * B)}
    for number, mixer in enumerate((first, second)):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in (layer | mixer).items()}

    def random(shape):
        fits = len(shape) > 1 and (format[0] == "F" or shape[-1] % 32 == 0)
        return stored(rng.normal(0, shape[-1] ** -0.5 if len(shape) > 1 else 1, shape), format if fits else "F32")

    tensors = {f"{name}.weight": random(shape) for name, shape in shapes.items()}
    tensors |= {"blk.0.ssm_dt.bias": random((V,)), "blk.0.ssm_a": stored(-rng.random(V))} if hybrid else {}
    if hybrid:
        tensors["blk.0.ssm_conv1d.weight"] = stored(rng.normal(size=(C, L)))
    if architecture == "qwen2":
        tensors |= {f"blk.{number}.attn_k.bias": random((K * D,)) for number in (0, 1)}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in settings.items()}
    return model_bytes(metadata, tensors)
