"""`timm:NAME`, with or without a weights tag, as in `timm:resnet50.a1_in1k`."""

from tunemill.models.entry import PRETRAINED, ModelEntry
from tunemill.models.sources.base import Call, Folders, Listing, LoadedModel, Suite, unknown_model


class Timm(Suite):
    prefix = "timm"
    package = "timm"
    options = frozenset({"image_size", "config"})

    def listing(self, folders: Folders) -> Listing:
        import timm

        aliases = timm.models.get_deprecated_models()
        return Listing(names=tuple(timm.list_models()), aliases=tuple(aliases))

    def listed_name(self, ref: str, folders: Folders) -> str | None:
        is_hub_id = ":" in ref  # timm's own `hf-hub:ORG/NAME`
        return None if is_hub_id else ref.partition(".")[0]

    def load(self, entry: ModelEntry) -> LoadedModel:
        import timm
        import torch

        if ":" not in entry.ref and not timm.is_model(entry.ref):
            raise unknown_model(entry.ref, self.prefix, timm.list_models())
        arguments = dict(entry.config)
        defaults = timm.get_pretrained_cfg(entry.ref)
        if entry.image_size and defaults and defaults.fixed_input_size:
            arguments.setdefault("img_size", entry.image_size)
        module = timm.create_model(entry.ref, pretrained=entry.weights == PRETRAINED, **arguments)

        channels, *sides = module.pretrained_cfg["input_size"]
        size = arguments.get("img_size", entry.image_size) or sides
        sides = [size, size] if isinstance(size, int) else size
        shape = (entry.batch_size or 1, arguments.get("in_chans", channels), *sides)
        return LoadedModel(module.eval(), lambda index: Call((torch.randn(shape),)))
