"""The inference engine. `load` a model, then ask it for logits or an answer; transformer.py is the forward pass."""

from .calibration import calibrated
from .capture import capture, logit_lens
from .conversation import Conversation
from .errors import EngineError
from .experiments import Experiment
from .generation import Generation, Token
from .hooks import Hook, Site, Step
from .model import Model, load
from .sampling import Sampling
from .session import Session
from .tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Conversation",
    "EngineError",
    "Experiment",
    "Generation",
    "Hook",
    "Model",
    "Sampling",
    "Session",
    "Site",
    "Step",
    "Token",
    "Tokenizer",
    "calibrated",
    "capture",
    "load",
    "load_tokenizer",
    "logit_lens",
]
