"""`tunemill.wrap`, on a bundle from the real stages."""

import copy
import dataclasses
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import tunemill
from tunemill.api import saving
from tunemill.api.arguments import unread_inputs
from tunemill.compile.stage import extract_and_compile
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.export import stage
from tunemill.export.identity import Identity
from tunemill.importer.stage import import_model
from tunemill.models.entries import expand

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


class Ranker(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(16, 8))
        self.dropout = nn.Dropout(0.5)
        self.labels, self.parts = list("abcdefgh"), [self.layer]

    def forward(self, x, scale=1.0, mask=None):
        values = self.dropout(self.layer(x)) * scale
        return Scores(values if mask is None else values * mask)

    def best(self, x):
        return [self.labels[at] for at in self(x).values.argmax(1)]


@pytest.fixture(scope="module")
def bundle(host_target, tmp_path_factory):
    source, exported, imported, out = map(tmp_path_factory.mktemp, "seib")
    saving.save((Ranker(), (X,), {}), source / "model.pt", "the model")
    with torch.no_grad():
        stage.export(*expand([ModelSpec(model="pickle:model.pt")], base=source), exported)
        import_model(exported, imported)
        extract_and_compile(imported, host_target, None, "auto", out)
    return out


def test_it_has_the_originals_class_attributes_methods_and_answers(bundle):
    model = Ranker().eval()
    stand_in = tunemill.wrap(bundle, model)
    assert isinstance(stand_in, Ranker) and not stand_in.training
    assert (stand_in.device.type, stand_in.dtype) == ("cpu", torch.float32)
    assert inspect.signature(stand_in.forward) == inspect.signature(model.forward)
    assert stand_in.best(X) == model.best(X)
    for answer in (stand_in(X, 1.0, None), stand_in(x=X, mask=None), stand_in.to("cpu").eval()(X)):
        assert type(answer) is Scores
        torch.testing.assert_close(answer.values, model(X).values)
    assert (stand_in.bundle_calls, stand_in.fallback_calls, stand_in.results) == (4, 0, None)


def test_it_keeps_no_weight_alive(bundle):
    model = Ranker()
    bias, stand_in = weakref.ref(model.layer.bias), tunemill.wrap(bundle, model)
    del model
    gc.collect()
    assert bias() is None and not any(each.numel() for each in stand_in.parameters())
    with pytest.raises(AttributeError, match="keeps no weights"):
        _ = stand_in.layer
    assert not hasattr(stand_in, "anything")


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[:3],), {}, "has shape"),
        ((X, 2.0), {}, "built without scale"),
        ((X,), {"mask": X[:, :8]}, "built without mask"),
    ],
)
def test_other_calls_raise_unless_pytorch_may_take_them(bundle, args, kwargs, message):
    model = Ranker()
    with pytest.raises(TunemillError, match=f"{message}.*fallback=True"):
        tunemill.wrap(bundle, model)(*args, **kwargs)
    stand_in = tunemill.wrap(bundle, model, fallback=True)
    answer = stand_in(*args, **kwargs)
    assert model.training and stand_in.layer.bias is model.layer.bias
    torch.testing.assert_close(answer.values, model.eval()(*args, **kwargs).values)
    stand_in(X)
    assert (stand_in.bundle_calls, stand_in.fallback_calls) == (1, 1)


def test_what_it_cannot_do_raises(bundle):
    stand_in = tunemill.wrap(bundle, Ranker())
    with pytest.raises(TypeError, match="unexpected keyword argument 'maks'"):
        stand_in(X, maks=X)
    parent = nn.Sequential(nn.Linear(16, 16), stand_in)
    with pytest.raises(TunemillError, match="for inference"):
        parent(X).values.sum().backward()
    with pytest.raises(TunemillError, match="no weights to save"):
        parent.state_dict()
    with pytest.raises(TunemillError, match="cannot move"):
        parent.half()
    with pytest.raises(TunemillError, match="cannot change"):
        stand_in.layer = nn.Identity()
    with pytest.raises(TunemillError, match="cannot change"):
        parent.load_state_dict({}, strict=False)


def test_the_bundle_answers_for_a_model_that_was_compiled_in_place(bundle):
    (model := Ranker()).compile(backend="eager")
    (stand_in := tunemill.wrap(bundle, model))(X)
    assert stand_in.bundle_calls == 1


def test_a_bundle_stands_in_for_no_other_model(bundle):
    with pytest.raises(TunemillError, match="other weights"):
        tunemill.wrap(bundle, Ranker(seed=1))
    with pytest.raises(TunemillError, match="made from a Ranker, and this is a Linear"):
        tunemill.wrap(bundle, nn.Linear(16, 8))
    (other := Ranker()).dropout = nn.ReLU()
    with pytest.raises(TunemillError, match="dropout has the class Dropout, not ReLU"):
        tunemill.wrap(tunemill.load(bundle), other)
    (adapted := Ranker()).adapter = nn.Linear(16, 8)
    with pytest.raises(TunemillError, match="without adapter"):
        tunemill.wrap(bundle, adapted)
    with torch.device("meta"):
        weightless = Ranker()
    assert tunemill.wrap(bundle, weightless).best(X) == Ranker().eval().best(X)


def test_it_can_be_copied_and_pickled(bundle):
    stand_in = tunemill.wrap(bundle, Ranker())
    for other in (copy.deepcopy(stand_in), pickle.loads(pickle.dumps(stand_in))):
        assert other.best(X) == stand_in.best(X)


def test_a_layers_settings_are_part_of_its_identity():
    model = nn.Sequential(nn.Conv1d(2, 2, 3))
    identity = Identity.of(model)
    model[0].dilation = (2,)
    assert "0 has the dilation (1,), not (2,)" in identity.difference(model)


def test_token_types_are_dropped_only_for_a_model_that_reads_none():
    from transformers import BertConfig, BertModel, DistilBertConfig, DistilBertModel

    with torch.device("meta"):
        assert unread_inputs(DistilBertModel(DistilBertConfig(n_layers=1))) == {"token_type_ids"}
        assert not unread_inputs(BertModel(BertConfig(num_hidden_layers=1)))


def test_state_in_a_pickled_class_is_found(export, tmp_path):
    class Counter(nn.Module):
        __module__, calls = "__main__", 0

        def forward(self, x):
            type(self).calls += 1
            return x * type(self).calls

    saving.save((Counter(), (X,), {}), tmp_path / "model.pt", "the model")
    with pytest.raises(TunemillError, match=r"Counter\.calls"):
        export("pickle:model.pt")
