"""One item of `models:`: a model, a list file, or a selection from a suite."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from tunemill.config.base import Name, Section
from tunemill.config.dynamic import Dimensions, Size, one_or_many
from tunemill.config.quality import Precision, QualityConfig, function_in
from tunemill.config.sweep import SWEPT, Point, points

Dtype = Literal["float32", "float64", "float16", "bfloat16"]
Embedding = Literal["normalized", "unnormalized"]

_INTEGER = re.compile(r"[-+]?\d{1,18}")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def parse_shard(shard: str) -> tuple[int, int]:
    """Which part, counted from 1, and of how many."""
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{shard!r} is not a shard; write 2/8 for the second of eight parts")
    return int(match[1]), int(match[2])


def _check_shard(shard: str) -> str:
    parse_shard(shard)
    return shard


def _retyped(value: Any) -> Any:
    """Numbers and booleans from text, as YAML gives `1e-5` and `--config` every value as text."""
    if isinstance(value, dict):
        return {key: _retyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_retyped(item) for item in value]
    if not isinstance(value, str):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    if _NUMBER.fullmatch(value):
        return float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _read_truth(given: Any) -> Any:
    return {"true": "normalized", "false": None}.get(str(given).lower(), given)


Texts = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]


class ModelSpec(Section):
    """A model. A plain string stands for a mapping with only `model`."""

    model: str | None = Field(default=None, min_length=1, max_length=4096)
    """`torchvision:NAME`, `timm:NAME`, `huggingface:ID`, `torchbench:NAME`,
    `path:FILE,class:NAME`, `FILE.pt2`, `list:FILE`, `fuser_log:FILE`, `pickle:FILE`, or a
    bare name."""
    suite: str | None = None
    """`torchvision`, `timm`, `huggingface` or `torchbench`. Without `model`, every model of that
    suite. With `model`, the suite that its bare names belong to."""
    name: Name | None = None
    """The name in paths and tables. Default: derived from `model`. For a list, a suite or a log,
    a prefix for each model's name."""
    batch_size: Annotated[Size | None, SWEPT] = None
    """Default: the one in the list file, else the source's own, else 1. A list of them is a
    [sweep](sweeps.md), as is one for `seq_len` or `precision`."""
    seq_len: Annotated[Size | None, SWEPT] = None
    """Tokens for a Hugging Face model. Default: 128, or the model's limit if that is lower."""
    image_size: Size | None = None
    """The height and width of a vision model's input. Default: the model's own."""
    weights: str | None = Field(default=None, min_length=1)
    """`random`, `pretrained` or a checkpoint file. Default: a local file's or folder's own
    weights, else `random`."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds random weights and example inputs."""
    dtype: Dtype | None = None
    """Casts floating-point weights and inputs. Default: as the source builds the model, which is
    `float32` in every suite."""
    config: Annotated[dict[str, Any], AfterValidator(_retyped)] = Field(default_factory=dict)
    """Changes to a Hugging Face config, or arguments for a torchvision or timm constructor."""
    architecture: str | None = None
    """The transformers class for a hub id or folder. Default: the one that its config names,
    without a masked-language or pre-training head."""
    embedding: Annotated[Embedding | bool | None, BeforeValidator(_read_truth)] = None
    """For a sentence-transformers model: return each row's pooled embedding, in place of the
    transformer's outputs. `true` means `normalized`, to length 1, and `unnormalized` leaves it as
    the model's own modules do. `weights` then defaults to `pretrained`."""
    revision: str | None = Field(default=None, min_length=1, max_length=255)
    """The branch, tag or commit of a Hugging Face hub id. Default: `main`, as it is when the model
    is exported. The report gives the commit."""
    depends_on: Texts = ()
    """Data files that a `path:` model reads. A change to one exports the model again."""
    graphs: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(one_or_many)] = ()
    """The subgraphs to take from a fuser log, counted from 0. Default: all."""
    include: Texts = ()
    """Of a list or suite, keep the names that match one of these patterns, as in `resnet*`."""
    exclude: Texts = ()
    """Of a list or suite, drop the names that match one of these patterns."""
    only: Texts = ()
    """Of a list or suite, keep exactly these names. Default: `TORCHBENCH_ONLY_MODELS`, if set."""
    shard: Annotated[str, AfterValidator(_check_shard)] | None = None
    """Of a list or suite, keep one part: `2/8` is every eighth name, starting at the second."""
    dynamic: Dimensions = Field(default_factory=dict)
    """Symbolic dimensions, by name. One bundle then serves every size in their ranges."""
    precision: Annotated[Precision, SWEPT] = "float32"
    """The lowest type that a layer may use. Inputs and outputs keep the model's own dtypes."""
    data: str | None = Field(default=None, min_length=1, max_length=4096)
    """[Real examples](data.md), for calibration and the gate: `FILE.npz`, `FILE.safetensors`,
    `FILE.txt`, `path:FILE,function:NAME`, or a folder of images."""
    quality: QualityConfig | None = None
    """What the model must keep. Default: below float32, a cosine of 0.99."""

    @field_serializer(*Point.model_fields, mode="wrap")
    def _write_lists(self, value: Any, write: SerializerFunctionWrapHandler) -> Any:
        return list(value) if isinstance(value, tuple) else write(value)

    @model_validator(mode="before")
    @classmethod
    def _read_plain_string(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @field_validator("model", "weights", "data")
    @classmethod
    def _refuse_control_characters(cls, text: str | None) -> str | None:
        if text is not None and re.search(r"[\x00-\x1f]", text.strip()):
            raise ValueError(f"{text!r} holds a control character; write it on one line")
        return text and text.strip()

    @field_validator("data")
    @classmethod
    def _check_function(cls, data: str | None) -> str | None:
        if data == "":
            raise ValueError("it is blank; name a file, or remove the key")
        function_in(data or "")
        return data

    @model_validator(mode="after")
    def _refuse_reduced_float64(self) -> Self:
        if (reduced := self.reduced_precision) and self.dtype == "float64":
            raise ValueError(
                f"precision: {reduced} does not apply to float64 layers; "
                "remove `precision` or `dtype`"
            )
        return self

    @model_validator(mode="after")
    def _refuse_swept_dimension(self) -> Self:
        if self.dynamic and any(each.batch_size or each.seq_len for each in self.points):
            raise ValueError(
                "a list for batch_size or seq_len does not go with `dynamic`; "
                "give the sizes as that dimension's `samples`"
            )
        return self

    @property
    def points(self) -> list[Point]:
        """One empty point, unless the model is a sweep."""
        return points(dict(self))

    def at(self, point: Point) -> Self:
        """With one value in place of each list. Everything after `expand` sees only these."""
        return self.model_copy(update=point.settings)

    @property
    def reduced_precision(self) -> Precision | None:
        asked = (self.at(point).precision for point in self.points)
        return next((each for each in asked if each != "float32"), None)

    @model_validator(mode="after")
    def _need_a_model(self) -> Self:
        if not self.model and not self.suite:
            raise ValueError("no model is named; add `model`, as in torchvision:resnet18")
        return self
