"""The pocket model's sizes. Every matrix row is a multiple of 32 long, the length of a Q8_0 block."""

WIDTH = 96
LAYERS = 4  # the draft block comes after these
ATTENTION_INTERVAL = 4  # three DeltaNet layers, then one of attention
HEAD_SIZE = 32
QUERY_HEADS, KV_HEADS = 4, 2
ROPE_SIZE, ROPE_BASE = 16, 10_000.0
DELTA_KEY_HEADS, DELTA_VALUE_HEADS = 2, 4
CONV_KERNEL = 4
EXPERTS, EXPERTS_USED, EXPERT_WIDTH = 8, 2, 32
SHARED_WIDTH = 96
NORM_EPSILON = 1e-6
