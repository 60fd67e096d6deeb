"""Inputs that fit a Hugging Face model, worked out from its `forward` and its config."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.sources.base import Call

FILLS = {"attention_mask": 1, "token_type_ids": 0}
DEFAULT_TOKENS = 128
DEFAULT_IMAGE_SIZE = 224
CHOICES = 2
AUDIO_SAMPLES = 16_000
AUDIO_FRAMES = 100
_WRAP_IT = "wrap the model in a class with get_example_inputs(), and use `path:`"

Inputs = dict[str, torch.Tensor]


def example_maker(module: Any, entry: ModelEntry) -> Callable[[int], Call]:
    accepted = inspect.signature(module.forward).parameters
    config = module.config
    main_input = module.main_input_name
    pairs_text_with_images = hasattr(module, "get_text_features") and "pixel_values" in accepted
    batch = entry.batch_size or 1

    def example(index: int) -> Call:
        inputs: Inputs = {}
        if "input_ids" in accepted and (main_input == "input_ids" or pairs_text_with_images):
            is_multiple_choice = type(module).__name__.endswith("ForMultipleChoice")
            rows = (batch, CHOICES) if is_multiple_choice else (batch,)
            inputs |= _text(_part(config, "text_config"), rows, entry.seq_len, padded=index > 0)
        if main_input == "pixel_values" or pairs_text_with_images:
            vision = _part(config, "vision_config", "encoder")
            inputs["pixel_values"] = _images(vision, batch, entry.image_size)
        if main_input in ("input_features", "input_values"):
            inputs[main_input] = _audio(_part(config, "encoder"), main_input, batch)
        if not inputs:
            model = type(module).__name__
            raise TunemillError(f"cannot make up the input {main_input!r} of {model}; {_WRAP_IT}")
        if "decoder_input_ids" in accepted and config.is_encoder_decoder:
            decoder = _part(config, "decoder")
            length = _length(decoder, entry.seq_len)
            inputs["decoder_input_ids"] = _tokens(decoder, (batch, length))
        return Call(kwargs={name: inputs[name] for name in accepted if name in inputs})

    return example


def _part(config: Any, *names: str) -> Any:
    """The part of a composite config that describes one tower, else the config itself."""
    parts = (getattr(config, name, None) for name in names)
    return next((part for part in parts if part is not None), config)


def _token_id(config: Any, role: str) -> int | None:
    token = getattr(config, f"{role}_token_id", None)
    token = token[0] if isinstance(token, list) and token else token
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else None


def _length(config: Any, wanted: int | None) -> int:
    limits = (
        getattr(config, f"max_{key}", 0) for key in ("position_embeddings", "target_positions")
    )
    limit = next((limit for limit in limits if limit and limit > 0), None)
    if limit is None:
        return wanted or DEFAULT_TOKENS
    if wanted is None:
        # RoBERTa and its relatives number their positions from after the padding token.
        reserved = 2 if _token_id(config, "pad") == 1 else 0
        return min(DEFAULT_TOKENS, limit - reserved)
    if wanted > limit:
        raise TunemillError(f"seq_len is {wanted} and the model has {limit} positions; lower it")
    return wanted


def _tokens(config: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Random tokens, other than those for padding and for the start and end of a text."""
    odds = torch.ones(config.vocab_size)
    for role in ("pad", "bos", "eos"):
        if (token := _token_id(config, role)) is not None:
            odds[token] = 0
    return torch.multinomial(odds, torch.Size(shape).numel(), replacement=True).reshape(shape)


def _text(config: Any, rows: tuple[int, ...], seq_len: int | None, padded: bool) -> Inputs:
    """Rows as a tokenizer makes them. Padded ones prove that the compiled model reads its mask."""
    length = _length(config, seq_len)
    shortest, longest = (max(1, length // 4), max(1, length - 1)) if padded else (length, length)
    lengths = torch.randint(shortest, longest + 1, (*rows, 1))
    positions = torch.arange(length)
    mask = positions < lengths
    tokens = _tokens(config, (*rows, length))
    if length > 1 and (end := _token_id(config, "eos")) is not None:
        tokens[positions == lengths - 1] = end
    if (padding := _token_id(config, "pad")) is not None:
        tokens[~mask] = padding
    inputs = {"input_ids": tokens, "attention_mask": mask.long()}
    if types := getattr(config, "type_vocab_size", 0):
        second_sentence = mask & (positions >= lengths // 2)
        inputs["token_type_ids"] = second_sentence.long() * int(padded and types > 1)
    return inputs


def _images(config: Any, batch: int, image_size: int | None) -> torch.Tensor:
    size = image_size or getattr(config, "image_size", None) or DEFAULT_IMAGE_SIZE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *sides)


def _audio(config: Any, name: str, batch: int) -> torch.Tensor:
    bins = getattr(config, "num_mel_bins", None)
    if name == "input_values":  # a waveform, or else a spectrogram
        return torch.randn(batch, *([AUDIO_SAMPLES] if bins is None else [config.max_length, bins]))
    if bins and hasattr(config, "max_source_positions"):
        # Whisper takes exactly one window, which its stem halves.
        return torch.randn(batch, bins, 2 * config.max_source_positions)
    for key in ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"):
        if hasattr(config, key):
            return torch.randn(batch, AUDIO_FRAMES, getattr(config, key))
    model = config.model_type
    raise TunemillError(f"the {model} config does not give the size of {name}; {_WRAP_IT}")
