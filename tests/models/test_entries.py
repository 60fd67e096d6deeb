import os
import random
import subprocess
import sys
from importlib.metadata import version

import pytest
from pydantic import ValidationError

from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models import catalogue
from tunemill.models.entries import MAX_MODELS
from tunemill.models.lists import read_list
from tunemill.models.sources import SUITES
from tunemill.models.sources.base import Folders


def names(found):
    return [entry.name for entry in found]


@pytest.mark.parametrize(
    ("model", "source", "name"),
    [
        ("torchvision:resnet18", "torchvision", "resnet18"),
        ("timm:resnet50.a1_in1k", "timm", "resnet50.a1_in1k"),
        ("huggingface:google-t5/t5-small", "huggingface", "t5-small"),
        ("huggingface:BertModel", "huggingface", "BertModel"),
        ("vit_b_32", "torchvision", "vit_b_32"),
        ("mixer_s32_224", "timm", "mixer_s32_224"),
        ("GPT2LMHeadModel", "huggingface", "GPT2LMHeadModel"),
        ("path:my models/a,b.py, class:Net", "path", "Net"),
        ("my models/modèle $(1).pt2", "pt2", "modèle_1_"),
    ],
)
def test_source_and_name(entries, tmp_path, model, source, name):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models/a,b.py").touch()
    (tmp_path / "my models/modèle $(1).pt2").touch()
    (entry,) = entries(model)
    assert (entry.source, entry.name) == (source, name)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("torchvision:resnet81", "did you mean resnet18"),
        ("huggingface:BertModle", "did you mean BertModel"),
        ("resnet18", "write torchvision:resnet18 or timm:resnet18"),
        ("vit_b_33", "torchvision:vit_b_32"),
        ("torchvison:resnet18", "did you mean 'torchvision'"),
        ("timm:", "names no model"),
        ("org/model", "write huggingface:org/model"),
        ("huggingface:./absent", "there is no folder"),
        ("path:net.py", "write path:FILE,class:NAME"),
        ("path:absent.py,class:Net", "there is no file"),
        ("x" * 4000 + ".pt2", "check the path"),
        ("list:absent.txt", "there is no file"),
        ("torchbench:alexnet", "set `torchbench_dir`"),
        ({"suite": "tim"}, "did you mean 'timm'"),
        ({"suite": "timm", "only": "resnet81"}, "timm:resnet18"),
        ({"suite": "timm", "include": "nothing*"}, "no model is selected"),
        ({"suite": "timm", "config": {"a": "x" * 2**20}}, "add up to more than 64 MiB"),
        ({"model": "torchvision:alexnet", "weights": "x" * 300}, "weights: there is no file"),
        ({"model": "torchvision:alexnet", "seq_len": 8}, "`seq_len` does not apply"),
        ({"model": "torchvision:alexnet", "shard": "1/2"}, "`shard` does not apply"),
        ({"model": "torchvision:alexnet", "weights": "pretraind"}, "use random, pretrained or"),
        ({"model": "huggingface:BertModel", "weights": "pretrained"}, "no pretrained weights"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_model_gets_one_line(entries, item, message):
    with pytest.raises(TunemillError) as raised:
        entries(item)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "../up"},
        {"shard": "0/4"},
        {"shard": "5/4"},
        {"batch_size": 0},
        {"dynamic": {"seq": {"min": 2}}},
        {"model": "timm:a\nb"},
        {"model": None},
    ],
)
def test_bad_keys_are_refused(keys):
    with pytest.raises(ValidationError):
        ModelSpec.model_validate({"model": "timm:resnet18"} | keys)


def test_numbers_that_yaml_reads_as_text():
    config = {"layer_norm_eps": "1e-5", "depths": ["2"], "hidden_act": "gelu", "bias": "false"}
    spec = ModelSpec(model="huggingface:BertModel", config=config)
    assert spec.config == {
        "layer_norm_eps": 1e-5,
        "depths": [2],
        "hidden_act": "gelu",
        "bias": False,
    }


def test_two_models_cannot_share_a_name(entries):
    with pytest.raises(TunemillError, match="torchvision:resnet18 and timm:resnet18 would both"):
        entries("torchvision:resnet18", "timm:resnet18")
    both = entries("torchvision:resnet18", {"suite": "timm", "only": "resnet18", "name": "timm"})
    assert names(both) == ["resnet18", "timm-resnet18"]


def test_suite_patterns(entries):
    found = entries({"suite": "torchvision", "include": "ResNet*", "exclude": ["*1?1", "*152"]})
    assert names(found) == ["resnet18", "resnet34", "resnet50"]


def test_an_exclusion_that_matches_nothing_warns(entries, caplog):
    assert "alexnet" in names(entries({"suite": "torchvision", "exclude": "alexnt"}))
    assert "`exclude` has 'alexnt'" in caplog.text


def test_a_misspelt_inclusion_warns_and_the_others_run(entries, caplog):
    assert names(entries({"suite": "torchvision", "include": ["vgg11", "alexnt"]})) == ["vgg11"]
    assert "`include` has 'alexnt'" in caplog.text
    assert "did you mean alexnet" in caplog.text


def test_shards_divide_a_suite(entries):
    shards = [names(entries({"suite": "torchvision", "shard": f"{n}/8"})) for n in range(1, 9)]
    assert sorted(name for shard in shards for name in shard) == names(
        entries({"suite": "torchvision"})
    )
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_only_from_the_environment_yields_to_the_config(entries, monkeypatch):
    monkeypatch.setenv("TORCHBENCH_ONLY_MODELS", "alexnet, vgg11,hf_Bert")
    assert names(entries({"suite": "torchvision"})) == ["alexnet", "vgg11"]
    assert names(entries({"suite": "torchvision", "only": ["vgg16"]})) == ["vgg16"]


def test_a_name_in_the_environment_that_selects_nothing_is_told(
    entries, monkeypatch, tmp_path, caplog
):
    (tmp_path / "mine.txt").write_text("timm:resnet18\n")
    both = ("list:mine.txt", {"suite": "huggingface"})
    monkeypatch.setenv("TORCHBENCH_ONLY_MODELS", "resnet18,BertModel")
    assert (names(entries(*both)), caplog.text) == (["resnet18", "BertModel"], "")
    monkeypatch.setenv("TORCHBENCH_ONLY_MODELS", "resnet18,resnet10t")
    assert names(entries(*both)) == ["resnet18"]
    assert "'resnet10t', which is no model of the config's" in caplog.text
    monkeypatch.setenv("TORCHBENCH_ONLY_MODELS", "resnet18,BertModle")
    with pytest.raises(TunemillError, match=r"ONLY_MODELS has 'BertModle'.*did you mean BertModel"):
        entries(*both)


def test_published_lists_read_as_they_are(entries, tmp_path):
    (tmp_path / "timm_models_list.txt").write_text("resnet18 128\nlong_gone_net 4\n")
    (tmp_path / "huggingface_models_list.txt").write_text("BertForMaskedLM,32\nT5Small,8\na/b, 2\n")
    found = entries("list:timm_models_list.txt", "list:huggingface_models_list.txt")
    assert [(entry.source, entry.ref, entry.batch_size) for entry in found] == [
        ("timm", "resnet18", 128),
        ("timm", "long_gone_net", 4),
        ("huggingface", "BertForMaskedLM", 32),
        ("huggingface", "google-t5/t5-small", 8),
        ("huggingface", "a/b", 2),
    ]
    overridden = entries({"model": "list:timm_models_list.txt", "batch_size": 1})
    assert [entry.batch_size for entry in overridden] == [1, 1]


def test_list_of_mixed_sources(entries, tmp_path):
    folder = tmp_path / "é lists"
    folder.mkdir()
    (folder / "my net.py").touch()
    (folder / "mine.txt").write_text("path:my net.py,class:Net,3\nhuggingface:BertModel\n")
    net, bert = entries({"model": "list:é lists/mine.txt", "seq_len": 7})
    assert (net.location, net.batch_size, net.seq_len) == (folder / "my net.py", 3, None)
    assert bert.seq_len == 7


@pytest.mark.parametrize("seed", range(40))
def test_lists_as_people_save_them(tmp_path, seed):
    rng = random.Random(seed)
    clean = [
        ("resnet18", 8),
        ("timm:vit_tiny", None),
        ("path:a b.py,class:N", 2),
        ("c, d.pt2", None),
    ]
    separator = rng.choice([",", ", ", " ", "\t", ";", "   "])
    lines = rng.choice([[], [f"Model{separator}Batch size"], ["# mine", "name"]])
    for model, batch_size in clean:
        cell = rng.choice([model, f'"{model}"'])
        ending = rng.choice(["", " ", ",,", "\t", "  # 4, a note", ",# a cell"])
        lines.append(cell + (f"{separator}{batch_size}" if batch_size else "") + ending)
        lines += rng.choice([[], [""], [",,,"], ["\t"], ['"",""'], ["#alexnet"]])
    text = rng.choice(["\n", "\r\n", "\r"]).join(lines)
    (tmp_path / "list").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert [(each.model, each.batch_size) for each in read_list(tmp_path / "list")] == clean


@pytest.mark.parametrize(
    "line",
    ["alexnet 0", "alexnet,-1", "alexnet 1.5", "alexnet many", "alexnet 1 2", "alexnt", "list:x"],
)
def test_bad_line_is_named(entries, tmp_path, line):
    (tmp_path / "mine.txt").write_text(f"vit_b_32\n{line}\n")
    with pytest.raises(TunemillError, match=r"mine\.txt, line 2"):
        entries("list:mine.txt")


@pytest.mark.parametrize(
    "text",
    [
        'a,"1,024"\npath:b.py,class:B',
        '"a" "1,024"\n"path:b.py,class:B"',
        "Text,Values\nmodel,batch\na 1.024E+03,\npath:b.py,class:B\nTotal,1024",
        "a;1 024\npath:b.py,class:B;",
        '"a","1024"\n"path:b.py,class:B",""',
        "a\t1,024.00\npath:b.py,class:B",
        'Model,Batch size,Notes\na,1024,"one; two, #3\nand more"\npath:b.py,class:B,,model',
        'notes;Batch size (rows);Model name\n5" disk;1024,0;a\n;;path:b.py,class:B',
        ",model,batch_size\n0,a,1024\n1,path:b.py,class:B,",
        "Our models for spring,,\n\nmodel,batch\na,1024\nmodel,batch\npath:b.py,class:B",
        "model  batch size  owner\na  1024  me\npath:b.py,class:B",
        "| model | batch size |\n| --- | --: |\n| a | 1024 |\n| path:b.py,class:B | |",
    ],
)
def test_further_columns_titles_and_grouped_digits(tmp_path, text):
    (tmp_path / "list").write_text(text)
    found = [(each.model, each.batch_size) for each in read_list(tmp_path / "list")]
    assert found == [("a", 1024), ("path:b.py,class:B", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\ntimm:b,1,024", "line 2: 1,024 may be one number"),
        ("model,batch size\ntimm:b,1,024", "line 2: 1,024 may be one number"),
        ("model,batch size\ntimm:b,8,fast", "line 2: it has more cells than the header's 2"),
        ("model,batch,notes\nb,2,560,fast", "line 2: 2,560 may be one number"),
        ("timm:b,8,fast", "line 1: cannot read the further column 'fast'"),
        ("batch,model\n1,024,b", "line 2: 1,024 may be one number"),
        ("batch,model\n1,b,fast", "line 2: it has more cells"),
        ("model,batch,notes\nb,1,024", "line 2: 1,024 may be one number"),
        ("b,1.024", "line 1: cannot read '1.024' as a batch size"),
        ("b;2,000", "line 1: '2,000' may mean 2 or 2000"),
        ("model,batch,seq_len\nb,1,64", "line 1: a list cannot set `seq_len`"),
        ("model,rows\nb,8", "line 2: 8 may be a batch size"),
        ("model,batch\n,8", "line 2: its model is empty"),
        ('model,batch,notes\na,1,"open\nb,2,x', "line 2: a quote is never closed"),
        ("Our many models\na,1", "line 1: cannot read"),
    ],
)
def test_an_ambiguous_row_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "list").write_text(text)
    with pytest.raises(TunemillError, match=message):
        read_list(tmp_path / "list")


@pytest.mark.parametrize("header", ["", '"model,batch size"\n', ",model,,batch\n"])
@pytest.mark.parametrize(
    "row", ["{},4", "{} 4", "{};4", '"{},4"', '"{} 4",,', '"{}\t4 # a note"', '"{}","4"']
)
def test_rows_quoted_whole_and_paths_with_separators(tmp_path, header, row):
    (tmp_path / "run,2b").mkdir()
    models = [
        "resnet18",
        "path:a, b;c.py,class:N",
        "a.pt2/b, c.pt2",
        "huggingface:./a,b",
        "huggingface:run,2b",
        "fuser_log:a, b.log",
    ]
    lines = [line for model in models for line in (row.format(model), model)]
    (tmp_path / "list").write_text(header + "\n".join(lines))
    found = [(each.model, each.batch_size) for each in read_list(tmp_path / "list")]
    assert found == [(model, size) for model in models for size in (4, None)]


@pytest.mark.parametrize(
    ("text", "size", "warning"),
    [
        ("a,8.000", 8, "line 1: 8.000 is read as 8"),
        ("model,batch size,notes\na,2,560", 2, "line 2: the batch size is read as 2, but 2,560"),
    ],
)
def test_a_batch_size_that_may_be_thousands_warns(tmp_path, caplog, text, size, warning):
    (tmp_path / "list").write_text(text)
    assert [each.batch_size for each in read_list(tmp_path / "list")] == [size]
    assert warning in caplog.text


def test_an_empty_quoted_cell_is_no_part_of_the_name(tmp_path):
    (tmp_path / "list").write_text('"resnet18",""\n')
    assert [(each.model, each.batch_size) for each in read_list(tmp_path / "list")] == [
        ("resnet18", None)
    ]


def test_too_many_models(entries, tmp_path):
    (tmp_path / "many.txt").write_text("".join(f"net{n}\n" for n in range(MAX_MODELS + 1)))
    with pytest.raises(TunemillError, match=f"more than {MAX_MODELS} models"):
        entries({"model": "list:many.txt", "suite": "timm"})


def test_files_follow_local_imports(entries, tmp_path):
    sources = {
        "net.py": "import torch\nfrom parts.blocks import Block",
        "parts/__init__.py": "",
        "parts/blocks.py": "from . import layers\nimport net",
        "parts/layers.py": "syntax error (",
        "vocabulary.txt": "",
    }
    (tmp_path / "parts").mkdir()
    for name, text in (sources | {"unrelated.py": ""}).items():
        (tmp_path / name).write_text(text)
    (entry,) = entries({"model": "path:net.py,class:Net", "depends_on": "vocabulary.txt"})
    assert sorted(entry.files) == sorted(tmp_path / name for name in sources)


def test_expanding_imports_no_framework(tmp_path):
    script = """
import pathlib, sys
from tunemill.config.model import ModelSpec
from tunemill.models.entries import expand
found = expand([ModelSpec(suite="timm"), ModelSpec(model="BertModel")], base=pathlib.Path())
assert len(found) > 500
assert not {"torch", "tvm", "transformers", "timm", "numpy", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_damaged_catalogue_is_written_again(tmp_path, monkeypatch):
    """The subprocess finds a small torchvision first, as the real one takes seconds to import."""
    (tmp_path / "torchvision").mkdir()
    (tmp_path / "torchvision/__init__.py").touch()
    (tmp_path / "torchvision/models.py").write_text("def list_models(): return ['only_net']")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = catalogue.cache_folder("catalogue") / f"torchvision-{version('torchvision')}.json"
    file.parent.mkdir(parents=True)
    file.write_text('{"format": "tunemill-cat')
    assert catalogue.listing(SUITES["torchvision"], Folders(tmp_path)).names == ("only_net",)
    assert "only_net" in file.read_text()


def test_a_list_may_have_fences_and_excels_separator_line(entries, tmp_path):
    (tmp_path / "models.csv").write_text("```csv\nsep=;\nmodel;batch size\ntimm:resnet18;4\n```\n")
    assert [(each.name, each.batch_size) for each in entries("list:models.csv")] == [
        ("resnet18", 4)
    ]


def test_a_spreadsheets_error_cell_is_no_comment(entries, tmp_path):
    (tmp_path / "models.csv").write_text("resnet18,#DIV/0!\n")
    with pytest.raises(TunemillError, match="line 1: cannot read"):
        entries("list:models.csv")
