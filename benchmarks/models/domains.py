"""The models of benchmarks/domains.yaml that no suite can call by itself."""

import torch
from torch import nn


class Conformer(nn.Module):
    """A speech encoder, as Wav2Vec2-BERT has it, on five seconds of filter banks."""

    def __init__(self) -> None:
        from transformers import Wav2Vec2BertConfig, Wav2Vec2BertModel

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
        self.encoder = Wav2Vec2BertModel(Wav2Vec2BertConfig(num_hidden_layers=6, **sizes))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.encoder(features).last_hidden_state

    def get_example_inputs(self) -> tuple[torch.Tensor]:
        return (torch.randn(1, 250, 160),)


class Segmenter(nn.Module):
    """UPerNet on a ConvNeXt-tiny."""

    def __init__(self) -> None:
        from transformers import ConvNextConfig, UperNetConfig, UperNetForSemanticSegmentation

        super().__init__()
        stages = [f"stage{n}" for n in range(1, 5)]
        backbone = ConvNextConfig(hidden_sizes=[96, 192, 384, 768], out_features=stages)
        sizes = {"hidden_size": 256, "num_labels": 19, "use_auxiliary_head": False}
        self.model = UperNetForSemanticSegmentation(
            UperNetConfig(backbone_config=backbone, **sizes)
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).logits

    def get_example_inputs(self) -> tuple[torch.Tensor]:
        return (torch.randn(1, 3, 192, 192),)


class Recommender(nn.Module):
    """In the manner of SASRec: attention over a user's last 50 items, then the best of 20,000."""

    def __init__(self) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(20_000, 64), nn.Parameter(torch.randn(50, 64))
        layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(50))

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        user = self.encoder(self.items(history) + self.places, self.mask, is_causal=True)[:, -1]
        return (user @ self.items.weight.T).topk(10).values

    def get_example_inputs(self) -> tuple[torch.Tensor]:
        return (torch.randint(20_000, (16, 50)),)


class Forecaster(nn.Module):
    """PatchTSMixer, on 512 steps of 21 series."""

    def __init__(self) -> None:
        from transformers import PatchTSMixerConfig, PatchTSMixerForPrediction

        super().__init__()
        sizes = {"context_length": 512, "patch_length": 16, "patch_stride": 16, "d_model": 48}
        config = PatchTSMixerConfig(num_input_channels=21, prediction_length=96, **sizes)
        self.model = PatchTSMixerForPrediction(config)

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        return self.model(past).prediction_outputs

    def get_example_inputs(self) -> tuple[torch.Tensor]:
        return (torch.randn(1, 512, 21),)


class LongReader(nn.Module):
    """Three layers of LongT5's encoder, whose attention is local, on 2,048 tokens."""

    def __init__(self) -> None:
        from transformers import LongT5Config, LongT5EncoderModel

        super().__init__()
        self.encoder = LongT5EncoderModel(LongT5Config(num_layers=3))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.encoder(tokens).last_hidden_state

    def get_example_inputs(self) -> tuple[torch.Tensor]:
        return (torch.randint(32_000, (1, 2048)),)
