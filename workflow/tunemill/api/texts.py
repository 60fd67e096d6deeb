"""Sentences as a model's example inputs."""

import copy
import inspect
import statistics
from typing import Any

from torch import nn

from tunemill.errors import TunemillError
from tunemill.models.data import MAX_EXAMPLES
from tunemill.models.entry import ModelEntry
from tunemill.models.sources.huggingface import HuggingFace, is_transformers_model

MAX_TOKENS = 512
MAX_BATCH = 32
BATCH_SAMPLES = (1, 8)


def tokenizer_for(model: nn.Module, given: Any, is_needed: bool) -> Any:
    """A copy, without the padding and truncation that its last call left set."""
    tokenizer: Any = given if given is not None else getattr(model, "tokenizer", None)
    if not hasattr(tokenizer, "save_pretrained"):
        if given is not None:
            raise TunemillError(f"`tokenizer` is a {type(given).__name__}; give a transformers one")
        if not is_needed:
            return None
        if not (is_transformers_model(model) and model.name_or_path):
            raise TunemillError("texts need a tokenizer; pass `tokenizer`, or give tensors")
        entry = ModelEntry(name=model.name_or_path, source="huggingface", ref=model.name_or_path)
        tokenizer = HuggingFace().tokenizer(entry, model)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer("")
    return tokenizer


def inputs_and_ranges(
    texts: list[str], tokenizer: Any, model: nn.Module
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text of the median length as inputs, and a `dynamic` for every batch and length."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    most = min(tokenizer.model_max_length, positions if positions > 0 else MAX_TOKENS, MAX_TOKENS)
    encoded = [
        tokenizer(text, truncation=True, max_length=most, return_tensors="pt")
        for text in texts[:MAX_EXAMPLES]
    ]
    lengths = [each["input_ids"].shape[1] for each in encoded]
    typical = statistics.median_high(lengths)
    declared = inspect.signature(model.forward).parameters
    inputs = {name: x for name, x in encoded[lengths.index(typical)].items() if name in declared}
    if "input_ids" not in inputs:
        raise TunemillError(
            f"{type(model).__name__} takes no input_ids; give its inputs as tensors"
        )
    batch = {"axes": dict.fromkeys(inputs, 0), "max": MAX_BATCH, "samples": BATCH_SAMPLES}
    seq = {"axes": dict.fromkeys(inputs, 1), "max": most, "samples": [max(typical, 2)]}
    return inputs, {"batch": batch, "seq": seq}
