"""`huggingface:` a hub id, a local folder, or a transformers class with its default config."""

import contextlib
import difflib
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunemill.bundle.nesting import OUTPUT, describe, flattener
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.downloads import network_faults
from tunemill.models.entry import PRETRAINED, ModelEntry
from tunemill.models.sources.base import Folders, Listing, LoadedModel, Suite, unknown_model
from tunemill.support.text import one_line

ALIASES = {
    "AllenaiLongformerBase": ("allenai/longformer-base-4096", "LongformerForMaskedLM"),
    "BigBird": ("BigBirdForMaskedLM", "BigBirdForMaskedLM"),
    "CamemBert": ("almanach/camembert-base", "CamembertForMaskedLM"),
    "DistillGPT2": ("distilbert/distilgpt2", "GPT2LMHeadModel"),
    "GoogleFnet": ("google/fnet-base", "FNetForMaskedLM"),
    "Reformer": ("ReformerForMaskedLM", "ReformerForMaskedLM"),
    "T5Small": ("google-t5/t5-small", "T5ForConditionalGeneration"),
    "YituTechConvBert": ("YituTech/conv-bert-base", "ConvBertForMaskedLM"),
}
"""What PyTorch's huggingface_models_list.txt means by names that are neither class nor hub id:
where the config comes from, and the class."""

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
HUB_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PREPROCESSING_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*processor_config.json")
EMBEDDING_FILES = ("modules.json", "*sentence*.json", "[0-9]*_*/*")
PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_PREPROCESSORS = {
    "pixel_values": ("AutoImageProcessor", "image processor"),
    "input_values": ("AutoFeatureExtractor", "feature extractor"),
    "input_features": ("AutoFeatureExtractor", "feature extractor"),
}

log = logging.getLogger(__name__)


class HuggingFace(Suite):
    prefix = "huggingface"
    package = "transformers"
    options = frozenset(
        {"seq_len", "image_size", "config", "architecture", "revision", "embedding"}
    )
    prepares = frozenset({"texts", "images"})

    def listing(self, folders: Folders) -> Listing:
        return Listing(names=tuple(_class_names()))

    def listed_name(self, ref: str, folders: Folders) -> str | None:
        """Listings are cached by transformers' version, so our own aliases stay out of them."""
        if not _is_class_name(ref) or _is_folder(ref, folders):
            return None
        return ALIASES[ref][1] if ref in ALIASES else ref

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        if spec.embedding:
            if spec.architecture or (_is_class_name(ref) and not _is_folder(ref, folders)):
                raise TunemillError(
                    f"`embedding` takes the classes that the model's files name; give {ref} "
                    "as a hub id or a folder, without `architecture`"
                )
            spec = spec.model_copy(update={"weights": spec.weights or PRETRAINED})
        if _is_folder(ref, folders):
            _refuse_revision(spec, f"the folder {ref}")
            return [self._folder_entry(folders.resolve(ref), spec, folders)]
        if ref.startswith(("/", ".", "~")) or ref.count("/") > 1:
            raise TunemillError(f"there is no folder {folders.resolve(ref)}; check the path")
        name = ref.rpartition("/")[2]
        if ref in ALIASES:
            ref, architecture = ALIASES[ref]
            spec = spec.model_copy(update={"architecture": spec.architecture or architecture})
        if _is_class_name(ref):
            _refuse_revision(spec, f"the class {ref}")
            if spec.weights == PRETRAINED:
                fix = f"name a hub id or a folder, with `architecture: {ref}`"
                raise TunemillError(f"the class {ref} has no pretrained weights; {fix}")
        return [self.entry(ref, spec, folders, name=name)]

    def _folder_entry(self, folder: Path, spec: ModelSpec, folders: Folders) -> ModelEntry:
        if not (folder / "config.json").is_file():
            raise TunemillError(f"{folder} has no config.json; write it with save_pretrained")
        weights = sorted(file for pattern in WEIGHT_FILES for file in folder.glob(pattern))
        if weights and spec.weights is None:
            spec = spec.model_copy(update={"weights": PRETRAINED})
        files = [folder / "config.json", *weights]
        patterns = [*PREPROCESSING_FILES, *(EMBEDDING_FILES if spec.embedding else ())]
        files += sorted({file for each in patterns for file in folder.glob(each) if file.is_file()})
        name = folder.resolve().name
        return self.entry(str(folder), spec, folders, name=name, location=folder, files=files)

    def pinned(self, entry: ModelEntry) -> ModelEntry:
        if entry.location or _is_class_name(entry.ref):
            return entry
        from transformers.utils import cached_file

        # The hub's cache keeps each file in a folder that is named after its commit.
        config = cached_file(entry.ref, "config.json", revision=entry.revision)
        if config is None:
            raise TunemillError(f"{entry.ref} has no config.json; name a transformers model")
        return entry.model_copy(update={"revision": Path(config).parent.name})

    def preprocessing_files(self, entry: ModelEntry) -> list[Path]:
        folder = entry.location
        return (
            sorted({file for each in PREPROCESSING_FILES for file in folder.glob(each)})
            if folder
            else []
        )

    def tokenizer(self, entry: ModelEntry, module: Any) -> Any:
        tokenizer = _preprocessor("AutoTokenizer", "tokenizer", entry)
        # For a folder without one, transformers 5.27 makes a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise _lacks("tokenizer", entry, "it has no vocabulary")
        if tokenizer.pad_token is None:
            padding = getattr(module.config, "pad_token_id", None)
            tokenizer.pad_token_id = (tokenizer.eos_token_id or 0) if padding is None else padding
        return tokenizer

    def image_transform(
        self, entry: ModelEntry, module: Any, size: tuple[int, int]
    ) -> Callable[[Any], Any]:
        processor = _preprocessor(*_PREPROCESSORS["pixel_values"], entry)
        return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]

    def save_preprocessing(self, entry: ModelEntry, module: Any, folder: Path) -> None:
        save_config(module, folder)
        if _is_class_name(entry.ref):
            return
        kind = module.main_input_name
        try:
            if kind == "input_ids":
                self.tokenizer(entry, module).save_pretrained(folder)
            elif kind in _PREPROCESSORS:
                _preprocessor(*_PREPROCESSORS[kind], entry).save_pretrained(folder)
        except Exception as error:  # the model itself needs none, so it must not fail for this
            log.warning("warning: the bundle will have no preprocessing: %s", error)

    def load(self, entry: ModelEntry) -> LoadedModel:
        import torch

        from tunemill.models.sources.huggingface_inputs import FILLS, example_maker

        if entry.embedding:
            from tunemill.models.sources.sentence_embedding import SentenceEmbedding

            whole = SentenceEmbedding(entry).eval()
            disable_caches(whole)
            return LoadedModel(whole, example_maker(whole, entry), FILLS)
        if _is_class_name(entry.ref):
            cls = _model_class(entry.ref)
            config = _default_config(cls, entry)
        else:
            config = _stored_config(entry)
            cls = _model_class(entry.architecture or _named_architecture(config))
        if entry.weights == PRETRAINED:
            module, loading = _pretrained(cls, config, entry)
            missing = sorted(loading["missing_keys"])
        else:
            module, missing = cls._from_config(config, dtype=torch.float32), []
        disable_caches(module)
        loaded = LoadedModel(module.eval(), example_maker(module, entry), FILLS)
        if missing := _drop_untrained_pooler(module, missing):
            _refuse_if_read(loaded, missing, entry)
        return loaded


def _preprocessor(auto_class: str, what: str, entry: ModelEntry) -> Any:
    import transformers

    if _is_class_name(entry.ref):
        raise _lacks(what, entry, "it is only a class")
    try:
        with network_faults(entry.ref):
            return getattr(transformers, auto_class).from_pretrained(
                entry.ref, revision=entry.revision, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise _lacks(what, entry, one_line(str(error), 120)) from error


def _lacks(what: str, entry: ModelEntry, cause: str) -> TunemillError:
    return TunemillError(
        f"{entry.name} has no {what} ({cause}); name a hub id or a folder that has one, "
        "or give `data` as FILE.npz"
    )


def _pretrained(cls: Any, config: Any, entry: ModelEntry) -> tuple[Any, dict[str, Any]]:
    """When a download fails, transformers 5.27 says that the repository has no weights.
    Asking the hub for the files directly gives the true error, or the weights."""
    import torch
    from huggingface_hub import errors, hf_hub_download

    load = functools.partial(
        cls.from_pretrained,
        entry.ref,
        revision=entry.revision,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
    )
    try:
        return load()
    except OSError:
        if entry.location:
            raise
    for name in HUB_WEIGHT_FILES:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(entry.ref, name, revision=entry.revision)
            break
    return load()


def _refuse_revision(spec: ModelSpec, what: str) -> None:
    if spec.revision:
        raise TunemillError(f"`revision` does not apply to {what}; remove it, or name a hub id")


def _drop_untrained_pooler(module: Any, missing: list[str]) -> list[str]:
    """A masked language model's checkpoint has none. Returns the weights that are still missing."""
    others = [name for name in missing if not name.startswith("pooler.")]
    if others == missing or "add_pooling_layer" not in inspect.signature(type(module)).parameters:
        return missing
    log.warning("the checkpoint has no pooler, so the model gives no pooler_output")
    module.pooler = None
    return others


def _refuse_if_read(loaded: LoadedModel, missing: list[str], entry: ModelEntry) -> None:
    """transformers gives random values to weights that a checkpoint lacks, which no check would
    notice. Some serve only in training, so they are set to NaN to see if an output uses them."""
    import torch

    weights = [tensor for name, tensor in loaded.module.named_parameters() if name in missing]
    with torch.no_grad():
        for weight in weights:
            weight.fill_(torch.nan)
        result = loaded.module(**loaded.example(0).kwargs)
        for weight in weights:
            weight.zero_()
    if any(each.isnan().any() for each in flattener(describe(result, OUTPUT), OUTPUT)(result)):
        raise TunemillError(
            f"{entry.ref} has no weight {missing[0]} for a {type(loaded.module).__name__}; "
            "set `architecture` to the class that it was trained as, or use `weights: random`"
        )


def save_config(module: Any, folder: Path) -> None:
    """`save_pretrained` would refuse some configs that a model runs with."""
    module.config.to_json_file(folder / "config.json")


def is_transformers_model(module: Any) -> bool:
    transformers = sys.modules.get("transformers.modeling_utils")
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def disable_caches(module: Any) -> None:
    """One forward pass needs no key-value cache, and a cache object cannot be an output."""
    for part in module.modules():
        config = getattr(part, "config", None)
        if config is not None and getattr(config, "use_cache", False):
            config.use_cache = False


def _is_class_name(ref: str) -> bool:
    return ref.isidentifier() and ref[0].isupper()


def _is_folder(ref: str, folders: Folders) -> bool:
    # Unlike Path.is_dir, this does not raise on a name that is too long for a path.
    return os.path.isdir(folders.resolve(ref))  # noqa: PTH112


def _class_names() -> list[str]:
    """Read from the auto classes' tables, since importing each model would take minutes."""
    from transformers.models.auto import modeling_auto

    names: set[str] = set()
    for table_name, table in vars(modeling_auto).items():
        if table_name.startswith("MODEL_") and table_name.endswith("_MAPPING_NAMES"):
            for classes in table.values():
                names.update([classes] if isinstance(classes, str) else classes)
    return sorted(names)


def _model_class(name: str) -> Any:
    import transformers

    cls = getattr(transformers, name, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise unknown_model(name, f"transformers {transformers.__version__}", _class_names())
    return cls


def _named_architecture(config: Any) -> str:
    """The class that the config names, but without a pre-training head, which no one deploys."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    for name in config.architectures or ():
        if hasattr(transformers, name) and not name.endswith(PRETRAINING_HEADS):
            return name
    base = MODEL_MAPPING_NAMES.get(config.model_type)
    if base is None:
        raise TunemillError(f"the {config.model_type} config names no class; set `architecture`")
    return base if isinstance(base, str) else base[0]


def _default_config(cls: Any, entry: ModelEntry) -> Any:
    defaults = cls.config_class()
    config = cls.config_class(**_changes(defaults, entry))
    if cls.__name__.endswith("ForSequenceClassification") and config.pad_token_id is None:
        config.pad_token_id = 0  # a causal classifier finds each row's last token by it
    return config


def _stored_config(entry: ModelEntry) -> Any:
    from transformers import AutoConfig

    stored = AutoConfig.from_pretrained(entry.ref, revision=entry.revision, trust_remote_code=False)
    changes = _changes(stored, entry)
    if not changes:
        return stored
    return type(stored).from_pretrained(entry.ref, revision=entry.revision, **changes)


def _changes(config: Any, entry: ModelEntry) -> dict[str, Any]:
    """A config accepts any key, so a misspelt one would silently leave the model full-sized."""
    known = [*config.to_dict(), *config.attribute_map]
    for key in entry.config:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.85)
        if nearest and not hasattr(config, key):
            raise TunemillError(
                f"{type(config).__name__} has no setting {key!r}; did you mean {nearest[0]!r}?"
            )
    resize = entry.image_size and entry.weights != PRETRAINED
    if resize and isinstance(getattr(config, "image_size", None), int):
        return {"image_size": entry.image_size} | entry.config
    return entry.config
