"""A sentence-transformers model as one module, from tokens to an embedding for each row."""

import importlib.util

import torch
from torch import nn

from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.support.packages import how_to_install


class SentenceEmbedding(nn.Module):
    """The model's own modules do the pooling and any dense layers."""

    main_input_name = "input_ids"

    def __init__(self, entry: ModelEntry) -> None:
        super().__init__()
        if importlib.util.find_spec("sentence_transformers") is None:
            fix = how_to_install("sentence-transformers")
            raise TunemillError(f"`embedding` needs sentence-transformers; {fix}")
        from sentence_transformers import SentenceTransformer
        from transformers.utils import cached_file

        # Without this file, the library would assume mean pooling.
        optional = {"revision": entry.revision, "_raise_exceptions_for_missing_entries": False}
        if cached_file(entry.ref, "modules.json", **optional) is None:
            raise TunemillError(
                f"{entry.name} has no modules.json to say how it pools its tokens; "
                "name a sentence-transformers model, or remove `embedding`"
            )
        whole = SentenceTransformer(
            entry.ref,
            revision=entry.revision,
            device="cpu",
            model_kwargs={"dtype": torch.float32},
            config_kwargs=dict(entry.config),
        )
        if whole.transformers_model is None:
            raise TunemillError(f"{entry.name} holds no transformer; wrap it, and use `path:`")
        self.stages = nn.Sequential(*whole)
        self.config = whole.transformers_model.config
        self.normalizes = entry.embedding == "normalized"

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        embedding = self.stages(features)["sentence_embedding"]
        return nn.functional.normalize(embedding, dim=1) if self.normalizes else embedding
