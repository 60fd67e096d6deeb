"""`torchvision:NAME`: classifiers, segmenters, detectors, video and optical flow models."""

import inspect
from typing import Any

from tunemill.models.entry import PRETRAINED, ModelEntry
from tunemill.models.sources.base import Call, Folders, Listing, LoadedModel, Suite, unknown_model

VIDEO_FRAMES = 16
DEFAULT_IMAGE_SIZE = 224


class Torchvision(Suite):
    prefix = "torchvision"
    package = "torchvision"
    options = frozenset({"image_size", "config"})

    def listing(self, folders: Folders) -> Listing:
        from torchvision import models

        return Listing(names=tuple(models.list_models()))

    def load(self, entry: ModelEntry) -> LoadedModel:
        import torch
        from torchvision import models

        if entry.ref not in models.list_models():
            raise unknown_model(entry.ref, self.prefix, models.list_models())
        construct = models.get_model_builder(entry.ref)
        weights = models.get_model_weights(entry.ref).DEFAULT
        arguments: dict[str, Any] = {"weights": weights if entry.weights == PRETRAINED else None}
        if "weights_backbone" in inspect.signature(construct).parameters:
            arguments["weights_backbone"] = None  # its default is a download
        family = construct.__module__.split(".")[2]
        if family == "vision_transformer" and entry.image_size:
            arguments["image_size"] = entry.image_size
        module = construct(**arguments | entry.config).eval()

        batch = entry.batch_size or 1
        crop = getattr(weights.transforms(), "crop_size", [DEFAULT_IMAGE_SIZE])[0]
        size = entry.image_size or getattr(module, "image_size", crop)

        def example(index: int) -> Call:
            if family == "detection":
                return Call(([torch.rand(3, size, size) for _ in range(batch)],))
            if family == "video":
                return Call((torch.randn(batch, 3, VIDEO_FRAMES, size, size),))
            images = 2 if family == "optical_flow" else 1
            return Call(tuple(torch.randn(batch, 3, size, size) for _ in range(images)))

        return LoadedModel(module, example)
