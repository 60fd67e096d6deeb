"""`timm:NAME`, with or without a weights tag, as in `timm:resnet50.a1_in1k`."""

from collections.abc import Callable
from typing import Any

from tunemill.models.entry import PRETRAINED, ModelEntry
from tunemill.models.sources.base import Call, Folders, Listing, LoadedModel, Suite, unknown_model

NOT_IN_CHECKPOINT = {"fbnetc_100": "bn_eps"}
"""Arguments that timm changes for published weights, and that a state dict does not show."""


class Timm(Suite):
    prefix = "timm"
    package = "timm"
    options = frozenset({"image_size", "config"})
    prepares = frozenset({"images"})

    def listing(self, folders: Folders) -> Listing:
        import timm

        aliases = timm.models.get_deprecated_models()
        return Listing(names=tuple(timm.list_models()), aliases=tuple(aliases))

    def listed_name(self, ref: str, folders: Folders) -> str | None:
        is_hub_id = ":" in ref  # timm's own `hf-hub:ORG/NAME`
        return None if is_hub_id else ref.partition(".")[0]

    def assumption(self, entry: ModelEntry) -> str | None:
        key = NOT_IN_CHECKPOINT.get(entry.ref.partition(".")[0])
        if not (entry.checkpoint and key) or key in entry.config:
            return None
        return (
            f"{entry.name} is built with the {key} of timm's published weights. If its checkpoint "
            f"does not descend from them, set {key} under config."
        )

    def image_transform(
        self, entry: ModelEntry, module: Any, size: tuple[int, int]
    ) -> Callable[[Any], Any]:
        import timm.data

        settings = timm.data.resolve_model_data_config(module)
        channels = entry.config.get("in_chans", settings["input_size"][0])
        # Weights for colour that were adapted to grey keep their three means.
        for key in ("mean", "std") if channels == 1 else ():
            settings[key] = (sum(settings[key]) / len(settings[key]),)
        return timm.data.create_transform(**settings | {"input_size": (channels, *size)})

    def load(self, entry: ModelEntry) -> LoadedModel:
        from unittest import mock

        import timm
        import torch

        from tunemill.models.checkpoint import read_checkpoint, with_classes_of

        if ":" not in entry.ref and not timm.is_model(entry.ref):
            raise unknown_model(entry.ref, self.prefix, timm.list_models())
        arguments = dict(entry.config)
        defaults = timm.get_pretrained_cfg(entry.ref)
        if entry.image_size and defaults and defaults.fixed_input_size:
            arguments.setdefault("img_size", entry.image_size)
        state = read_checkpoint(entry.checkpoint) if entry.checkpoint else None

        def construct(**changes: Any) -> Any:
            pretrained = state is not None or entry.weights == PRETRAINED
            return timm.create_model(entry.ref, pretrained=pretrained, **changes | arguments)

        if state is None:
            module = construct()
        else:
            classes = (defaults or timm.models.PretrainedCfg()).num_classes
            # timm 1.0 has no option to build a model for its published weights without them.
            with mock.patch("timm.models._builder.load_pretrained"):
                module = with_classes_of(state, construct, classes)

        channels, *sides = module.pretrained_cfg["input_size"]
        size = arguments.get("img_size", entry.image_size) or sides
        sides = [size, size] if isinstance(size, int) else size
        shape = (entry.batch_size or 1, arguments.get("in_chans", channels), *sides)
        return LoadedModel(
            module.eval(), lambda index: Call((torch.randn(shape),)), checkpoint=state
        )
