"""What-ifs that each make one point. A preset changes the default set-up: 6,500 + 300 tokens on a laptop."""

PRESETS = [
    {
        "id": "long-prompt",
        "title": "A long prompt on a laptop",
        "point": "Reading waits for compute, and writing waits for memory.",
        "view": "system",
        "setup": {},
    },
    {
        "id": "cold-start",
        "title": "A cold start",
        "point": "Every weight comes off the disk before the first token is read.",
        "view": "system",
        "setup": {"cold": True},
    },
    {
        "id": "oversized-context",
        "title": "An oversized context",
        "point": "Room for 262,144 tokens is set aside, and 6,800 arrive.",
        "view": "memory",
        "setup": {"context": 262_144},
    },
    {
        "id": "draft-helps",
        "title": "A draft that helps",
        "point": "A dense 27B model checks five tokens in one read of its weights.",
        "view": "timeline",
        "setup": {"shape": "qwen3.8-27b", "drafter": "qwen3.5-0.8b"},
    },
    {
        "id": "draft-hurts",
        "title": "A draft that hurts",
        "point": "In a mixture, each drafted token wakes experts of its own.",
        "view": "timeline",
        "setup": {"drafter": "qwen3.5-0.8b"},
    },
    {
        "id": "too-large",
        "title": "A model that doesn't fit",
        "point": "GPT-3 at 16 bits a weight, and the nearest set-ups that run.",
        "view": "memory",
        "setup": {"shape": "gpt3-175b", "quant": "F16", "prompt_tokens": 1500},
    },
]
