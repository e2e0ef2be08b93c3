# pyright: reportMissingImports=false
"""The qwen35moe forward pass in torch, for training. Weights have their GGUF names and layout.

Axes: B rows of a batch, T tokens, H heads, D head size, W the model's width, C tokens of a chunk.
"""

import torch
from torch import Tensor
from torch.nn import functional

from . import shape
from .shape import HEAD_SIZE, WIDTH

Weights = dict[str, Tensor]
CHUNK = 32


def is_attention(layer: int) -> bool:
    return layer == shape.LAYERS or (layer + 1) % shape.ATTENTION_INTERVAL == 0


def matrix(*sizes: int, gain: float = 1.0) -> Tensor:
    return torch.randn(sizes) * gain * sizes[-1] ** -0.5


def new_block(layer: int) -> Weights:
    block = {
        "attn_norm.weight": torch.ones(WIDTH),
        "post_attention_norm.weight": torch.ones(WIDTH),
        "ffn_gate_inp.weight": matrix(shape.EXPERTS, WIDTH, gain=0.5),
        "ffn_gate_exps.weight": matrix(shape.EXPERTS, shape.EXPERT_WIDTH, WIDTH),
        "ffn_up_exps.weight": matrix(shape.EXPERTS, shape.EXPERT_WIDTH, WIDTH),
        "ffn_down_exps.weight": matrix(shape.EXPERTS, WIDTH, shape.EXPERT_WIDTH, gain=0.2),
        "ffn_gate_inp_shexp.weight": torch.zeros(1, WIDTH),
        "ffn_gate_shexp.weight": matrix(shape.SHARED_WIDTH, WIDTH),
        "ffn_up_shexp.weight": matrix(shape.SHARED_WIDTH, WIDTH),
        "ffn_down_shexp.weight": matrix(WIDTH, shape.SHARED_WIDTH, gain=0.2),
    }
    if layer == shape.LAYERS:
        block |= {f"nextn.{norm}.weight": torch.ones(WIDTH) for norm in ("enorm", "hnorm", "shared_head_norm")}
        block["nextn.eh_proj.weight"] = matrix(WIDTH, 2 * WIDTH)
    if is_attention(layer):
        # Queries start out resembling their keys, so that "attend to where this word came up" is close at hand.
        key = matrix(shape.KV_HEADS, HEAD_SIZE, WIDTH)
        noise, gate = matrix(2, shape.QUERY_HEADS, HEAD_SIZE, WIDTH, gain=0.8)
        query = 0.6 * key.repeat_interleave(shape.QUERY_HEADS // shape.KV_HEADS, 0) + noise
        return block | {
            "attn_q.weight": torch.stack([query, gate], 1).reshape(-1, WIDTH).clone(),
            "attn_k.weight": key.reshape(-1, WIDTH).clone(),
            "attn_v.weight": matrix(shape.KV_HEADS * HEAD_SIZE, WIDTH),
            "attn_q_norm.weight": torch.ones(HEAD_SIZE),
            "attn_k_norm.weight": torch.ones(HEAD_SIZE),
            "attn_output.weight": matrix(WIDTH, shape.QUERY_HEADS * HEAD_SIZE, gain=0.2),
        }
    heads = shape.DELTA_VALUE_HEADS
    channels = (2 * shape.DELTA_KEY_HEADS + heads) * HEAD_SIZE
    return block | {
        "attn_qkv.weight": matrix(channels, WIDTH),
        "attn_gate.weight": matrix(heads * HEAD_SIZE, WIDTH),
        "ssm_conv1d.weight": matrix(channels, shape.CONV_KERNEL),
        "ssm_alpha.weight": matrix(heads, WIDTH, gain=0.1),
        "ssm_beta.weight": matrix(heads, WIDTH, gain=0.1),
        "ssm_a": -torch.ones(heads),  # not trained: the bias below can set the same rates
        "ssm_dt.bias": torch.linspace(-1, -5, heads),  # memories that last from 3 tokens to 150
        "ssm_norm.weight": torch.ones(HEAD_SIZE),
        "ssm_out.weight": matrix(WIDTH, heads * HEAD_SIZE, gain=0.2),
    }


def norm(x: Tensor, weight: Tensor | float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + shape.NORM_EPSILON) * weight


def rope(x: Tensor) -> Tensor:  # [B, T, H, D]
    half = shape.ROPE_SIZE // 2
    angles = torch.arange(x.shape[1])[:, None, None] * shape.ROPE_BASE ** (-torch.arange(half) / half)
    first, second, rest = x.split([half, half, HEAD_SIZE - 2 * half], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attention(x: Tensor, block: Weights) -> Tensor:  # [B, T, W]
    x = norm(x, block["attn_norm.weight"])
    query, gate = (x @ block["attn_q.weight"].T).unflatten(-1, (-1, 2, HEAD_SIZE)).unbind(-2)
    key, value = ((x @ block[f"attn_{name}.weight"].T).unflatten(-1, (-1, HEAD_SIZE)) for name in "kv")
    query, key = rope(norm(query, block["attn_q_norm.weight"])), rope(norm(key, block["attn_k_norm.weight"]))
    heads = (part.transpose(1, 2) for part in (query, key, value))
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)
    return (mixed * gate.sigmoid()).flatten(2) @ block["attn_output.weight"].T


@torch.autocast("cpu", enabled=False)
def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The gated delta rule a chunk at a time. Vectors are [B, T, H, D], and log_decay and beta are [B, T, H, 1].

    Each token's correction depends on those before it in the chunk, which is a triangular system of equations.
    Solving that replaces C small steps with a few matrix products.
    """
    query, key, value, log_decay, beta = (
        part.float().unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4) for part in (query, key, value, log_decay, beta)
    )  # [chunks, B, H, C, D]
    faded = log_decay.cumsum(-2)  # from the start of the chunk to each token
    between = (faded - faded.mT).clamp(-30, 0).exp().tril()  # the clamp keeps out slow denormal numbers
    from_start, to_end = faded.clamp(min=-30).exp(), between[..., -1, :, None]
    overlap = key @ key.mT * between * beta
    unmix = torch.linalg.solve_triangular(overlap, torch.eye(CHUNK), upper=False, unitriangular=True) * beta.mT
    scores = query @ key.mT * between
    state = torch.zeros(*key.shape[1:3], HEAD_SIZE, HEAD_SIZE)
    outputs = []
    for q, k, v, start, end, solve, score in zip(query, key, value, from_start, to_end, unmix, scores, strict=True):
        corrections = solve @ (v - start * (k @ state))
        outputs.append(start * (q @ state) + score @ corrections)
        state = start[..., -1:, :] * state + k.mT @ (end * corrections)
    return torch.cat(outputs, 2).transpose(1, 2)


def deltanet(x: Tensor, block: Weights) -> Tensor:  # [B, T, W]
    x = norm(x, block["attn_norm.weight"])
    padded = functional.pad(x @ block["attn_qkv.weight"].T, (0, 0, shape.CONV_KERNEL - 1, 0))
    taps = block["ssm_conv1d.weight"].T.contiguous()
    mixed = functional.silu(sum(padded[:, lag : lag + x.shape[1]] * tap for lag, tap in enumerate(taps)))
    head_counts = [shape.DELTA_KEY_HEADS, shape.DELTA_KEY_HEADS, shape.DELTA_VALUE_HEADS]
    query, key, value = mixed.unflatten(-1, (-1, HEAD_SIZE)).split(head_counts, 2)
    # Value head h uses key head h mod the number of key heads, as in GGUF files.
    copies = shape.DELTA_VALUE_HEADS // shape.DELTA_KEY_HEADS
    query, key = (torch.cat([functional.normalize(part, dim=-1, eps=1e-6)] * copies, 2) for part in (query, key))
    log_decay = block["ssm_a"] * functional.softplus(x @ block["ssm_alpha.weight"].T + block["ssm_dt.bias"])
    beta = (x @ block["ssm_beta.weight"].T).sigmoid()
    read = delta_rule(query * HEAD_SIZE**-0.5, key, value, log_decay[..., None], beta[..., None])
    gated = norm(read, block["ssm_norm.weight"]).flatten(2) * functional.silu(x @ block["attn_gate.weight"].T)
    return gated @ block["ssm_out.weight"].T


def experts(x: Tensor, block: Weights) -> tuple[Tensor, Tensor]:
    """The feed-forward part, and a loss that is 1 when the experts share the tokens evenly and more otherwise."""
    x = norm(x, block["post_attention_norm.weight"])
    with torch.autocast("cpu", enabled=False):  # in bfloat16, experts would often tie
        probabilities = (x @ block["ffn_gate_inp.weight"].T).softmax(-1)
    chosen = probabilities >= probabilities.topk(shape.EXPERTS_USED).values[..., -1:]
    shares = probabilities * chosen / (probabilities * chosen).sum(-1, keepdim=True)
    # Experts this small are quicker to run all at once, with zero shares for most, than to sort tokens for.
    gate, up = (x @ block[f"ffn_{name}_exps.weight"].flatten(0, 1).T for name in ("gate", "up"))
    inner = (functional.silu(gate) * up).unflatten(-1, (shape.EXPERTS, -1)) * shares[..., None]
    routed = inner.flatten(2) @ block["ffn_down_exps.weight"].mT.flatten(0, 1)
    inner = functional.silu(x @ block["ffn_gate_shexp.weight"].T) * (x @ block["ffn_up_shexp.weight"].T)
    shared = inner @ block["ffn_down_shexp.weight"].T * (x @ block["ffn_gate_inp_shexp.weight"].T).sigmoid()
    load = chosen.float().mean((0, 1)) / shape.EXPERTS_USED
    return routed + shared, shape.EXPERTS * (load * probabilities.mean((0, 1))).sum()


def run_block(x: Tensor, block: Weights) -> tuple[Tensor, Tensor]:
    x = x + (attention if "attn_q.weight" in block else deltanet)(x, block)
    update, imbalance = experts(x, block)
    return x + update, imbalance


def draft_input(next_embeddings: Tensor, hidden: Tensor, block: Weights) -> Tensor:
    """What the draft block reads: the embedding of token t+1, then the state at t after the final norm."""
    halves = [norm(next_embeddings, block["nextn.enorm.weight"]), norm(hidden, block["nextn.hnorm.weight"])]
    return torch.cat(halves, -1) @ block["nextn.eh_proj.weight"].T
