"""From a checkpoint's tokenizer files to GGUF's `tokenizer.*` metadata."""

from typing import Any

from gguf import TokenType

from .checkpoint import Checkpoint
from .convert_model import ELSEWHERE
from .errors import WeightsError

# GGUF stores a pre-tokenizer's name, not its rule, so the rule must be recognised. Each is keyed by its cuts and by
# whether a word in the vocabulary is taken whole.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
_TEKKEN = _CASED % ("*", "+") + _CASED % ("+", "*") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {
    (("gpt-2 bytes",), False): "gpt-2",
    (("digits", "gpt-2 bytes"), False): "smollm",
    ((_WORDS % r"\p{N}", "bytes"), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), False): "dbrx",
    ((_TEKKEN, "bytes"), True): "tekken",
}
_SPECIAL_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}

_Vocabulary = dict[int, tuple[str, TokenType]]


def vocabulary_metadata(checkpoint: Checkpoint, config: dict[str, Any], rows: int) -> dict[str, Any]:
    """`rows` is the height of the embedding matrix, which may exceed the vocabulary."""
    description, settings = checkpoint.json("tokenizer.json"), checkpoint.json("tokenizer_config.json")
    if any(step.get("type") == "ByteLevel" for step in _steps(description.get("pre_tokenizer"), "pretokenizers")):
        vocabulary, values = _byte_level(description)
    else:
        vocabulary, values = _sentencepiece(checkpoint, rows)

    listed = [{"id": int(id)} | token for id, token in settings.get("added_tokens_decoder", {}).items()]
    for token in listed + description.get("added_tokens", []):
        if token.get("lstrip") or token.get("rstrip") or token.get("single_word"):
            raise WeightsError(f"its token {token['content']!r} has spacing rules that GGUF can't hold. {ELSEWHERE}")
        if vocabulary.get(token["id"]) != (token["content"], TokenType.UNKNOWN):
            kind = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
            vocabulary[token["id"]] = (token["content"], kind)
    if not 0 <= min(vocabulary) <= max(vocabulary) < rows:
        raise WeightsError(f"its tokenizer has ids beyond the model's {rows:,}. Check that they belong together.")
    entries = [vocabulary.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(rows)]
    values |= {"tokens": [token for token, _ in entries], "token_type": [int(kind) for _, kind in entries]}
    values |= _special_ids(settings, [config, checkpoint.json("generation_config.json")], vocabulary)
    values["add_bos_token"] = _adds_bos(description, settings, default=values["model"] == "llama")

    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    if template := _chat_template(checkpoint, settings):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A tokenizer's component is nothing, one step, or a sequence of steps."""
    if component and component.get("type") == "Sequence":
        return [step for part in component[key] for step in _steps(part, key)]
    return [component] if component else []


def _describe_cut(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2 bytes" if step.get("use_regex", True) else "bytes"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return None


def _byte_level(description: dict[str, Any]) -> tuple[_Vocabulary, dict[str, Any]]:
    model = description["model"]
    cuts = tuple(map(_describe_cut, _steps(description["pre_tokenizer"], "pretokenizers")))
    name = _PRE_TOKENIZERS.get((cuts, bool(model.get("ignore_merges"))))
    normalisers = {step["type"] for step in _steps(description.get("normalizer"), "normalizers")}
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if name is None or normalisers - {"NFC"} or model.get("type", "BPE") != "BPE" or has_affixes:
        raise WeightsError(f"its tokenizer splits or normalises text in a way the converter doesn't know. {ELSEWHERE}")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    values = {"model": "gpt2", "pre": name, "merges": merges} | ({"normalizer.nfc": True} if normalisers else {})
    return {id: (token, TokenType.NORMAL) for token, id in model["vocab"].items()}, values


def _sentencepiece(checkpoint: Checkpoint, rows: int) -> tuple[_Vocabulary, dict[str, Any]]:
    import sentencepiece

    if (path := checkpoint.find("tokenizer.model")) is None:
        raise WeightsError(f"it has neither a byte-level tokenizer.json nor a tokenizer.model. {ELSEWHERE}")
    model: Any = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(path.read_bytes())
    except RuntimeError:
        raise WeightsError("tokenizer.model is not a SentencePiece model. Download it again.") from None
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    vocabulary = {
        id: (model.id_to_piece(id), next((kind for kind, test in tests.items() if test(id)), TokenType.NORMAL))
        for id in range(len(model))
    }
    scores = [model.get_score(id) for id in vocabulary]
    # GGUF implies BPE, whose scores are ranks, with nothing normalised away.
    sample = "a  \ufb01\tb "
    if not all(score.is_integer() for score in scores) or model.decode(model.encode(sample)) != sample:
        raise WeightsError(f"its SentencePiece model is not plain BPE with byte fallback. {ELSEWHERE}")
    prefixed = model.id_to_piece(model.encode("a")[0]).startswith("▁")
    scores += [-1000.0] * (rows - len(scores))
    return vocabulary, {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _special_ids(settings: dict[str, Any], configs: list[dict[str, Any]], vocabulary: _Vocabulary) -> dict[str, Any]:
    def listed(role: str) -> list[int]:
        values = [config.get(f"{role}_token_id") for config in configs]
        return [id for value in values for id in (value if isinstance(value, list) else [value]) if id in vocabulary]

    ids = {token: id for id, (token, _) in vocabulary.items()}
    values: dict[str, Any] = {}
    for role, key in _SPECIAL_KEYS.items():
        token = settings.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        if candidates := ([ids[token]] if token in ids else listed(role)):
            values[key] = candidates[0]
    if set(listed("eos")) - {values.get("eos_token_id")}:
        values["eos_token_ids"] = sorted(set(listed("eos")))
    return values


def _adds_bos(description: dict[str, Any], settings: dict[str, Any], default: bool) -> bool:
    for step in _steps(description.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            return "SpecialToken" in step["single"][0]
    return bool(settings.get("add_bos_token", default))


def _chat_template(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    if path := checkpoint.find("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}.get("default")
    return template
