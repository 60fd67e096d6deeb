"""`torchvision:NAME`: classifiers, segmenters, detectors, video and optical flow models."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunemill.models.entry import RANDOM, ModelEntry
from tunemill.models.sources.base import Call, Folders, Listing, LoadedModel, Suite, unknown_model

VIDEO_FRAMES = 16
DEFAULT_IMAGE_SIZE = 224

_AUXILIARY_HEADS = {
    "inception": "aux_logits",
    "googlenet": "aux_logits",
    "segmentation": "aux_loss",
}
_AUXILIARY_WEIGHTS = ("AuxLogits.", "aux1.", "aux_classifier.")
_ZERO_EPS = "eps=0 in its batch norms, if they are frozen"
NOT_IN_CHECKPOINT = {
    "googlenet": "transform_input=True",
    "inception_v3": "transform_input=True",
    "quantized_googlenet": "transform_input=True",
    "quantized_inception_v3": "transform_input=True",
    "fasterrcnn_resnet50_fpn": _ZERO_EPS,
    "keypointrcnn_resnet50_fpn": _ZERO_EPS,
    "maskrcnn_resnet50_fpn": _ZERO_EPS,
    "retinanet_resnet50_fpn": _ZERO_EPS,
}
"""Settings that torchvision changes for published weights, and that a state dict does not show."""


class Torchvision(Suite):
    prefix = "torchvision"
    package = "torchvision"
    options = frozenset({"image_size", "config"})
    prepares = frozenset({"images"})

    def listing(self, folders: Folders) -> Listing:
        from torchvision import models

        return Listing(names=tuple(models.list_models()))

    def assumption(self, entry: ModelEntry) -> str | None:
        setting = NOT_IN_CHECKPOINT.get(entry.ref)
        is_settled = "weights" in entry.config or "transform_input" in entry.config
        if not (entry.checkpoint and setting) or is_settled:
            return None
        return (
            f"{entry.name} is built as for torchvision's published weights, with {setting}. If its "
            "checkpoint does not descend from them, set config: {weights: null}; if it does, "
            "config: {weights: DEFAULT} removes this note."
        )

    def image_transform(
        self, entry: ModelEntry, module: Any, size: tuple[int, int]
    ) -> Callable[[Any], Any]:
        from torchvision import models

        published = models.get_model_weights(entry.ref)
        weights = published.verify(entry.config.get("weights") or "DEFAULT")
        transform = weights.transforms()
        if not hasattr(transform, "crop_size"):
            return transform
        margin = transform.resize_size[0] / transform.crop_size[0]
        return weights.transforms(crop_size=max(size), resize_size=round(max(size) * margin))

    def load(self, entry: ModelEntry) -> LoadedModel:
        import torch
        from torchvision import models

        from tunemill.models.checkpoint import read_checkpoint

        if entry.ref not in models.list_models():
            raise unknown_model(entry.ref, self.prefix, models.list_models())
        construct = models.get_model_builder(entry.ref)
        weights = models.get_model_weights(entry.ref).DEFAULT
        arguments: dict[str, Any] = {"weights": None if entry.weights == RANDOM else "DEFAULT"}
        if "weights_backbone" in inspect.signature(construct).parameters:
            arguments["weights_backbone"] = None  # its default is a download
        family = construct.__module__.split(".")[2]
        if family == "vision_transformer" and entry.image_size:
            arguments["image_size"] = entry.image_size
        arguments |= entry.config
        state = read_checkpoint(entry.checkpoint) if entry.checkpoint else None
        if state is None:
            module = construct(**arguments).eval()
        else:
            classes = len(weights.meta.get("categories", ()))
            module = _for_checkpoint(construct, family, arguments, classes, state).eval()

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

        return LoadedModel(module, example, checkpoint=state)


def _for_checkpoint(
    construct: Callable[..., Any],
    family: str,
    arguments: dict[str, Any],
    classes: int,
    state: Mapping[str, Any],
) -> Any:
    """Built as for the published weights, except where the checkpoint shows otherwise."""
    from torchvision.ops import FrozenBatchNorm2d

    from tunemill.models.checkpoint import with_classes_of

    arguments = _shown_by(state, family) | arguments

    def build(**changes: Any) -> Any:
        with builds_as_published(state):
            return construct(**changes | arguments)

    module = with_classes_of(state, build, classes)
    frozen = (name for name, part in module.named_modules() if isinstance(part, FrozenBatchNorm2d))
    # Only a model that was built without published weights trains these layers.
    if any(f"{name}.num_batches_tracked" in state for name in frozen):
        arguments |= {"weights": None, "weights_backbone": None}
        module = with_classes_of(state, build, classes)
    return module


def _shown_by(state: Mapping[str, Any], family: str) -> dict[str, Any]:
    """The builder's arguments that can be read from the weights, but for the number of classes."""
    shown: dict[str, Any] = {}
    if family in _AUXILIARY_HEADS:
        shown[_AUXILIARY_HEADS[family]] = any(name.startswith(_AUXILIARY_WEIGHTS) for name in state)
    if family == "vision_transformer" and {"encoder.pos_embedding", "conv_proj.weight"} <= {*state}:
        patches = math.isqrt(state["encoder.pos_embedding"].shape[1] - 1)
        shown["image_size"] = patches * state["conv_proj.weight"].shape[-1]
    if (points := state.get("roi_heads.keypoint_predictor.kps_score_lowres.bias")) is not None:
        shown["num_keypoints"] = len(points)
    return shown


@contextlib.contextmanager
def builds_as_published(state: Mapping[str, Any]) -> Iterator[None]:
    """torchvision 0.29 has no way to build a model for its published weights without them.

    In this context its builders load nothing. They get `state` in place of the download, as some
    rename its old keys. An argument that was given wins over the one that the weights would force.
    """
    from unittest import mock

    import torch
    from torchvision import models

    overrides = {
        "_ovewrite_named_param": dict.setdefault,
        "_ovewrite_value_param": lambda _, given, published: published if given is None else given,
    }
    builders = {
        sys.modules[models.get_model_builder(name).__module__] for name in models.list_models()
    }
    with contextlib.ExitStack() as patches:
        patch = patches.enter_context
        patch(mock.patch.object(models.WeightsEnum, "get_state_dict", return_value=state))
        patch(mock.patch.object(torch.nn.Module, "load_state_dict"))
        for module in builders:
            for name in overrides.keys() & vars(module).keys():
                patch(mock.patch.object(module, name, overrides[name]))
        yield
