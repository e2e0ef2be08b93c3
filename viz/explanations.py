"""The words for every operation and sub-step. explain.py is the way to read them.

An equation calls things what the reference kernel calls them. The letters are in palette.DIMENSIONS and
costs.SYMBOLS.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    """What all the operations that run one kernel have in common."""

    title: str
    sentence: str
    equation: str
    why: str
    change: str  # what would change its cost


class Place(NamedTuple):
    """What one operation, or one sub-step, is for. An empty `why` or `equation` is its kind's."""

    title: str
    sentence: str
    why: str = ""
    equation: str = ""


_SMALL = "It is a tiny share of the work, so its time is mostly the fixed cost of starting an operation."
_GATE_COST = "Its cost follows the tokens and the inner width, and is small beside the projections on either side."

KINDS = {
    "embedding": Kind(
        "Embedding",
        "Looks up one row of a table for each token id.",
        "y[t] = table[ids[t]]",
        "An id is only a label. Its row is a learnt vector, which arithmetic can work on.",
        "Only the rows looked up are read, so a larger vocabulary makes the file larger and this no slower.",
    ),
    "scale": Kind(
        "Scale",
        "Multiplies every value by one constant.",
        "y = factor · x",
        "The model was trained with this constant, so its weights assume it.",
        _SMALL,
    ),
    "rms_norm": Kind(
        "RMS norm",
        "Divides each vector by its typical size, then weights each value.",
        "y = x / √(mean(x²) + ε) · weight",
        "The stream grows as layers add to it. The norm hands the next part a vector of steady size.",
        _SMALL,
    ),
    "projection": Kind(
        "Projection",
        "Multiplies each token's vector by a matrix of weights.",
        "y = x · weightᵀ",
        "Projections hold nearly all of a model's weights, and do nearly all of its arithmetic.",
        "The matrix is read once however many tokens use it. One token waits for memory, so fewer bits per weight "
        "speed it up. Many tokens wait for arithmetic, which fewer bits do not reduce.",
    ),
    "rope": Kind(
        "Rotary position embedding",
        "Turns pairs of values by an angle that grows with the token's position.",
        "(a, b) → (a·cos θ − b·sin θ, a·sin θ + b·cos θ)",
        "Queries and keys turn alike, so a score depends on how far apart two tokens are.",
        _SMALL,
    ),
    "cache_write": Kind(
        "Cache write",
        "Appends the new tokens' keys and values to this layer's cache.",
        "cache ← cache followed by (keys, values)",
        "A token's key and value never change, so keeping them saves running every earlier token again.",
        "Fewer key-value heads or a smaller number format shrink each token's share. A sliding window caps the total.",
    ),
    "attention": Kind(
        "Attention",
        "Each query scores the keys it may see, and takes that blend of their values.",
        "y = softmax(mask(factor · queries · keysᵀ)) · values",
        "This is where a token gets information from other tokens. The rest of the layer treats each alone.",
        "Each new token reads the whole cache, so decode slows as the text grows, and prefill's work grows with the "
        "square of its length. Shared key-value heads, a sliding window or DeltaNet reduce it.",
    ),
    "sigmoid_gate": Kind(
        "Sigmoid gate",
        "Lets through between none and all of each value.",
        "y = x · σ(gate),  σ(g) = 1 / (1 + exp(−g))",
        "A token can turn down a result that it has no use for.",
        _SMALL,
    ),
    "convolution": Kind(
        "Short convolution",
        "Blends each channel with its own values at the last few tokens.",
        "y[t] = silu(Σᵢ weight[i] · x[t − L + 1 + i])",
        "It lets a key describe the tokens just before it, and gives DeltaNet a sense of their order.",
        "Its cost follows the channels and the convolution's length, and never the length of the text.",
    ),
    "unit_norm": Kind(
        "Unit norm",
        "Scales each head's vector to length 1.",
        "y = x / √(Σ x² + ε)",
        "With keys of length 1, a correction never overshoots, so the state stays bounded.",
        _SMALL,
    ),
    "decay": Kind(
        "Decay",
        "Turns a score into the share of the state that survives this token.",
        "y = exp(rate · log(1 + exp(alpha + bias))),  rate < 0",
        "A state of fixed size must forget. Near 1 a head remembers for long, and near 0 it starts afresh.",
        _SMALL,
    ),
    "sigmoid": Kind(
        "Sigmoid",
        "Squeezes each value into the range from 0 to 1.",
        "y = 1 / (1 + exp(−x))",
        "It turns any number into a share.",
        _SMALL,
    ),
    "delta_rule": Kind(
        "Delta rule",
        "Each token fades the state, corrects what it holds for its key, then reads it.",
        "state ← faded + key ⊗ correction;  y = query · state / √A",
        "The state stands in for a key-value cache. It never grows, and the price is that recall is not exact.",
        "The state is read and written once a pass, so a token costs the same at any position. More or larger heads "
        "remember more and cost more.",
    ),
    "swiglu": Kind(
        "SwiGLU",
        "Multiplies each value by a smooth switch, set by its gate.",
        "y = silu(gate) · up,  silu(g) = g / (1 + exp(−g))",
        "Without a bend between them, two matrices in a row could do no more than one.",
        _GATE_COST,
    ),
    "residual": Kind(
        "Residual addition",
        "Adds a part's result to the stream that runs through the model.",
        "y = stream + factor · update",
        "Each part only edits the stream, so what earlier layers wrote is still there for later ones.",
        _SMALL,
    ),
    "geglu": Kind(
        "GeGLU",
        "Multiplies each value by a smooth switch, set by its gate.",
        "y = gelu(gate) · up",
        "Without a bend between them, two matrices in a row could do no more than one.",
        _GATE_COST,
    ),
    "gelu": Kind(
        "GELU",
        "Keeps large positive values, and takes negative ones smoothly to zero.",
        "y = ½x · (1 + tanh(√(2/π) · (x + 0.044715·x³)))",
        "Without a bend between them, two matrices in a row could do no more than one.",
        _GATE_COST,
    ),
    "router": Kind(
        "Router",
        "Scores every expert for each token, and picks the best few.",
        "p = softmax(x · weightᵀ);  shares = top k of p / their sum",
        "Experts that are not picked are not read, so a large model decodes at the speed of a small one.",
        "The router itself is cheap. What it picks sets the cost of the three projections that follow.",
    ),
    "expert_projection": Kind(
        "Expert projection",
        "Multiplies each token's vector by the matrix of each expert that it chose.",
        "y[t, j] = x[t] · weight[experts[t, j]]ᵀ",
        "The experts hold most of a mixture's weights, and each token uses only a few of them.",
        "Each distinct expert is read once a pass: one token reads k of them, and a long prompt nearly all. Fewer "
        "chosen experts or fewer bits per weight speed up decode.",
    ),
    "expert_mix": Kind(
        "Expert mix",
        "Adds up the chosen experts' results, each weighted by its share.",
        "y[t] = Σⱼ shares[t, j] · outputs[t, j]",
        "The router's confidence decides how much each expert counts.",
        _SMALL,
    ),
}

_HEAD_NORM = "Queries and keys of steady size keep the scores from growing until softmax sees only one token."
_POST_NORM = "It keeps one part from swamping the stream."
_SHARED = "What every token needs is learnt once here, which leaves the routed experts free to differ."
_JOIN = "The state and the embedding differ in size, and are brought to one scale before they are joined."

OPERATIONS = {
    "token_embd": Place("Token embedding", "Looks up each token's vector, which starts the residual stream."),
    "embedding_scale": Place("Embedding scale", "Multiplies the embeddings by a constant before the first layer."),
    "attn_norm": Place("Norm before the mixer", "Brings each token's stream to a steady size before tokens are mixed."),
    "attn_q": Place(
        "Queries",
        "Makes each token's queries: what each head is looking for.",
        "Each head has its own query, so a token can look for several things at once.",
    ),
    "attn_k": Place(
        "Keys",
        "Makes each token's keys: what later tokens can find it by.",
        "Keys are cached, so having fewer key heads than query heads saves memory for every token.",
    ),
    "attn_v": Place(
        "Values",
        "Makes each token's values: what it hands to the tokens that attend to it.",
        "Keeping values apart from keys lets a token be found by one thing and pass on another.",
    ),
    "attn_q_norm": Place("Query norm", "Brings each query head to a steady size.", _HEAD_NORM),
    "attn_k_norm": Place("Key norm", "Brings each key head to a steady size.", _HEAD_NORM),
    "rope_q": Place("RoPE on queries", "Turns each pair of query values by an angle that grows with the position."),
    "rope_k": Place("RoPE on keys", "Turns each pair of key values by an angle that grows with the position."),
    "cache_write": Place("Cache write", KINDS["cache_write"].sentence),
    "attention": Place("Attention", KINDS["attention"].sentence),
    "attn_q_gate": Place(
        "Attention's gate",
        "Makes a gate for each value that attention returns.",
        "Attention weights must sum to 1. The gate lets a head that found nothing useful stay silent.",
    ),
    "attn_gating": Place("Gating attention", "Lets through between none and all of each of attention's results."),
    "attn_output": Place(
        "Attention's output",
        "Combines the heads' results into one update of the model's width.",
        "The heads worked apart. This matrix decides where in the stream each one's findings are written.",
    ),
    "attn_qkv": Place(
        "Queries, keys and values",
        "Makes DeltaNet's queries, keys and values, side by side.",
        "A key is an address in the state, a value is what to store there, and a query is an address to read.",
    ),
    "ssm_alpha": Place(
        "Forgetting score",
        "Scores, for each head, how much this token should make it forget.",
        "Because the score depends on the token, a head can clear its state when the subject changes.",
    ),
    "ssm_beta": Place(
        "Writing score",
        "Scores, for each head, how firmly this token should be written.",
        "The state has limited room, so tokens that matter little should leave little trace.",
    ),
    "ssm_conv1d": Place("Short convolution", KINDS["convolution"].sentence),
    "ssm_q_norm": Place(
        "Query to length 1",
        "Scales each query to length 1.",
        "Only a query's direction then matters to what it reads.",
    ),
    "ssm_k_norm": Place("Key to length 1", "Scales each key to length 1."),
    "ssm_decay": Place("Decay", KINDS["decay"].sentence),
    "ssm_strength": Place(
        "Writing strength",
        "Turns the writing score into a share between 0 and 1.",
        "At 1 the token replaces what its key recalled, and at 0 it writes nothing.",
    ),
    "delta_rule": Place("Delta rule", KINDS["delta_rule"].sentence),
    "ssm_norm": Place(
        "Norm of what was read",
        "Brings what each head read from its state to a steady size.",
        "A state may be nearly empty or full, and the next matrix should not have to allow for both.",
    ),
    "attn_gate": Place(
        "DeltaNet's gate",
        "Makes a gate for each value that was read from the state.",
        "The token itself decides how much of what it read is worth passing on.",
    ),
    "ssm_gating": Place(
        "Gating DeltaNet",
        "Multiplies what was read by a smooth switch, set by the gate.",
        "A token can turn down a result that it has no use for.",
    ),
    "ssm_out": Place(
        "DeltaNet's output",
        "Combines the heads' results into one update of the model's width.",
        "The heads worked apart. This matrix decides where in the stream each one's findings are written.",
    ),
    "post_attention_norm": Place("Norm after the mixer", "Brings the mixer's update to a steady size.", _POST_NORM),
    "attn_residual": Place("First addition", "Adds what the mixer gathered from other tokens to the stream."),
    "ffn_norm": Place("Norm before feed-forward", "Brings each token's stream to a steady size once more."),
    "ffn_gate": Place(
        "Feed-forward gate",
        "Tests the token against many learnt patterns, one for each inner value.",
        "The three feed-forward matrices are most of a dense layer's weights, and so most of decode's time.",
    ),
    "ffn_up": Place(
        "Feed-forward up",
        "Widens the token's vector into the values that the gate will switch.",
        "The wider the inner layer, the more patterns it can tell apart.",
    ),
    "ffn_swiglu": Place("SwiGLU", "Switches each inner value on or off, smoothly, by its gate."),
    "ffn_geglu": Place("GeGLU", "Switches each inner value on or off, smoothly, by its gate."),
    "ffn_gelu": Place("GELU", KINDS["gelu"].sentence),
    "ffn_down": Place(
        "Feed-forward down",
        "Turns the inner values back into one update of the model's width.",
        "Each inner value that is switched on adds its own learnt vector to the update.",
    ),
    "router": Place("Router", KINDS["router"].sentence),
    "ffn_gate_exps": Place("Experts' gates", "Each chosen expert tests the token against its own learnt patterns."),
    "ffn_up_exps": Place("Experts up", "Each chosen expert makes the values that its gate will switch."),
    "expert_swiglu": Place("Experts' SwiGLU", "Switches each chosen expert's inner values on or off, smoothly."),
    "ffn_down_exps": Place(
        "Experts down",
        "Each chosen expert turns its inner values into an update of the model's width.",
        equation="y[t, j] = x[t, j] · weight[experts[t, j]]ᵀ",
    ),
    "expert_mix": Place("Expert mix", KINDS["expert_mix"].sentence),
    "ffn_gate_shexp": Place("Shared expert's gate", "The expert that every token visits tests its patterns.", _SHARED),
    "ffn_up_shexp": Place("Shared expert up", "The shared expert makes the values that its gate will switch.", _SHARED),
    "shared_swiglu": Place("Shared expert's SwiGLU", "Switches the shared expert's inner values on or off, smoothly."),
    "ffn_down_shexp": Place("Shared expert down", "The shared expert turns its inner values into an update.", _SHARED),
    "ffn_gate_inp_shexp": Place(
        "Shared expert's score",
        "Makes one number for each token: how much of the shared expert to take.",
        "The shared expert is not routed, so it gets a weight of its own in place of a share.",
    ),
    "shared_gating": Place("Gating the shared expert", "Lets through between none and all of its update."),
    "shared_add": Place("Adding the shared expert", "Adds the shared expert's update to the routed experts'.", _SHARED),
    "post_ffw_norm": Place("Norm after feed-forward", "Brings the feed-forward update to a steady size.", _POST_NORM),
    "ffn_residual": Place("Second addition", "Adds the feed-forward update to the stream, which ends the layer."),
    "output_norm": Place("Final norm", "Brings the last layer's stream to a steady size for the output head."),
    "output": Place(
        "Output head",
        "Scores every token of the vocabulary as the next one: the logits.",
        "It has a row for every token, which makes it a small model's largest matrix. Prefill runs it only for the "
        "last position.",
    ),
    "logit_scale": Place("Logit scale", "Multiplies the logits by a constant, as a fixed temperature would."),
    "enorm": Place("Draft block: embedding norm", "Brings the next token's embedding to a steady size.", _JOIN),
    "hnorm": Place("Draft block: state norm", "Brings the model's last state to a steady size.", _JOIN),
    "eh_proj": Place(
        "Draft block: join",
        "Merges the next token's embedding and the model's state into one vector.",
        "From the two, one extra layer can guess the token after next without running the model.",
    ),
    "shared_head_norm": Place("Draft block: final norm", "Brings the draft block's stream to a steady size."),
}

# In the order that each kernel makes them.
SUB_STEPS = {
    "attention.mask": Place(
        "Causal mask",
        "Marks the positions that each token may see: itself and earlier ones.",
        "No token depends on a later one, which is what makes its key and value safe to cache.",
        "mask[t, s] = s ≤ t, and inside the window if there is one",
    ),
    "attention.scores": Place(
        "Attention scores",
        "Scores each key by how well it lines up with the query.",
        "The factor, usually 1/√D, stops scores growing with the head size. A masked score is −∞.",
        "scores[h, t, s] = factor · query[t, h] · key[s, h's KV head]",
    ),
    "attention.weights": Place(
        "Attention weights",
        "Turns each token's scores into shares that sum to 1.",
        "The shares must go somewhere, so a head with nothing to find often parks them on the first token.",
        "weights = exp(scores) / Σₛ exp(scores)",
    ),
    "router.scores": Place(
        "Router scores",
        "Gives each expert one score for each token.",
        "Each expert has one learnt row, and attracts the tokens that line up with it.",
        "scores = x · weightᵀ",
    ),
    "router.probabilities": Place(
        "Router probabilities",
        "Turns the scores into shares that sum to 1.",
        "They rank the experts, and later weight the results of those that are chosen.",
        "probabilities = exp(scores) / Σₑ exp(scores)",
    ),
    "router.experts": Place(
        "Chosen experts",
        "Keeps the k likeliest experts for each token.",
        "The choice is all or nothing, so a small change in a score can swap one expert for another.",
        "experts = the k largest of probabilities",
    ),
    "delta_rule.faded": Place(
        "Fade",
        "Shrinks the whole state by this token's decay.",
        "Old entries weaken at every token, which makes room for new ones.",
        "faded = decay · state",
    ),
    "delta_rule.recalled": Place(
        "Recall",
        "Reads what the state already holds for this token's key.",
        "Knowing what is there lets the token replace it, where plain addition would pile values up.",
        "recalled = key · faded",
    ),
    "delta_rule.correction": Place(
        "Correction",
        "Takes a share of the gap between the token's value and what was recalled.",
        "This gap is the delta in the name. A token that the state already predicts writes nothing.",
        "correction = strength · (value − recalled)",
    ),
    "delta_rule.state": Place(
        "Write",
        "Writes the correction into the state, at this token's key.",
        "What is stored at keys that are at right angles to this one is left as it was.",
        "state = faded + key ⊗ correction",
    ),
}
