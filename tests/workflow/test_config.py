import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml

from tunemill.cli.init import STARTER
from tunemill.config.load import check_config, load_config
from tunemill.config.schema import SCHEMA_FILE, schema_text
from tunemill.errors import TunemillError
from tunemill.paths import DEFAULT_CONFIG
from tunemill.pipeline.run import Run
from tunemill.pipeline.stages import Export

ROOT = Path(__file__).parents[2]
CLEAN = """\
# a café's models
models:
  - model: torchvision:resnet18
    batch_size: 2

tuning:
  minutes: 0.0001
"""
MODELS = "models: [torchvision:resnet18]\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)
)


@pytest.fixture
def load(tmp_path):
    def load_content(content, **overrides):
        path = tmp_path / "my cönfig.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides=overrides)

    return load_content


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(": 2", ":\t2\t# two"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN + "benchmark:\n  # warmup: 3\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


def test_overrides_merge_into_mappings_replace_lists_and_may_be_text(load):
    config = load(CLEAN, tuning={"trials": "7"}, models=["timm:resnet50"], retry_failed="true")
    assert (config.tuning.trials, config.tuning.minutes, config.retry_failed) == (7, 1e-4, True)
    assert [spec.model for spec in config.models] == ["timm:resnet50"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "models is missing"),
        ("models: []", "models: the list is empty"),
        ("- resnet18", "must hold keys"),
        ("model: resnet18", "unknown key 'model'; did you mean 'models'"),
        (MODELS + "tuning: {trails: 3}", "tuning: unknown key 'trails'; did you mean 'trials'"),
        (MODELS + "tuning: {trials: many}", "tuning.trials: expected a valid integer, not 'many'"),
        (MODELS + "tuning: {trials: yes}", "tuning.trials: expected a number, not true, yes"),
        ("models: [{model: a, batch_size: off}]", "batch_size: expected a number, not false"),
        (MODELS + "machine: no", "machine: false, no or off is not a value for this key"),
        (MODELS + "tuning: {trials: -1}", "tuning.trials: expected greater than or equal to 0"),
        (MODELS + "tuning: {minutes: .nan}", "tuning.minutes: expected a finite number"),
        (MODELS + "tuning: 3", "tuning: expected a mapping"),
        (MODELS + "mode: evaluate", "mode: 'evaluate' is not a choice; did you mean 'eval'"),
        (MODELS + "benchmark: {against: [onnx_runtime]}", "against[0]: 'onnx_runtime' is not a"),
        (MODELS + "benchmark: {executor: graph}", "removed Relay and the graph executor in 0.20"),
        (MODELS + "targets: [{name: ../up}]", "targets[0].name: '../up' cannot be a name"),
        (MODELS + "targets: [{name: a}, {name: A}]", "two targets are named 'a'"),
        (MODELS + "targets: [{target: llvm haswell}]", "'haswell' is not an option"),
        (MODELS + "targets: [{rpc: {port: 9190}}]", "targets[0].rpc.key is missing"),
        (MODELS + "results: a{b}", "without braces"),
        (MODELS + "results: a$(id)", "cannot be the results folder"),
        ("models: [{model: resnet18, name: =1+1}]", "cannot be a name"),
        ("models: [{model: resnet18, name: $(reboot)}]", "cannot be a name"),
        (MODELS + MODELS, "line 2: the key 'models' is given twice"),
        ("models: [{<<: {model: a, model: b}}]", "the key 'model' is given twice"),
        ("models: [a\nmode: b: c", "line 2"),
        ("models: !!python/object/apply:os.getpid []", "constructor"),
        (b"models: [caf\xe9]", "save it as UTF-8"),
        ("a: " + "[" * 33 + "]" * 33, "nested deeper than the limit of 32"),
        pytest.param("a: " + "[" * 100_000, "line 1", id="deep"),
        pytest.param(ALIAS_BOMB, "more than the limit of 200,000 values", id="bomb"),
        pytest.param("#" * 3_000_000, "larger than the limit of 2 MiB", id="large"),
        ("models: &a [*a]", "stands inside itself"),
        (MODELS + "2030-01-02: x", "unknown key '2030-01-02'"),
        (MODELS + "tuning: {2030-13-45 10:00:00: x}", "tuning: unknown key '2030-13-45 10:00:00'"),
        (MODELS + "on: x", "unknown key 'on'"),
        (MODELS + "~: x", "unknown key '~'"),
        (MODELS + "[a, b]: x", "line 2: a list or mapping cannot be a key"),
        (MODELS + "machine: !!binary /w==", "line 2: a config cannot hold !!binary"),
        (MODELS + "retry_failed: !!bool maybe", "line 2: the value cannot be read as bool"),
        (MODELS + "results: 2030", "results: expected a path, not 2030; put it in quotes"),
        (MODELS + "results: ~no-such-user/a", "unknown user's home"),
        *(
            pytest.param(f"{MODELS}{key}: {path}", f"{key}: {message}", id=f"{key} {message}")
            for key in ("results", "lock_dir", "torchbench_dir")
            for path, message in (("a/" + "é" * 128, "the name"), ("abc/" * 600, "the whole path"))
        ),
        *(
            pytest.param(
                f"a: &a {value}\nmodels: [{'*a,' * 100}]", "aliases expand to more than", id="text"
            )
            for value in ("x" * 100_000, f"[{'x' * 100_000}]", f"{{? {'x' * 100_000} : 1}}")
        ),
    ],
)
def test_a_bad_config_gets_one_line_with_the_key_and_the_fix(load, content, message):
    with pytest.raises(TunemillError) as refusal:
        load(content)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_keys_and_dates_are_the_text_that_was_typed(load):
    config = load(
        "results: 2030-01-02\n"
        "models:\n"
        "- &first {model: a, batch_size: 10, config: {id2label: {0: cat, no: 2030-01-02}}}\n"
        "- {<<: *first, model: b}\n"
    )
    assert config.results == Path("2030-01-02")
    assert [(spec.model, spec.batch_size) for spec in config.models] == [("a", 10), ("b", 10)]
    assert config.models[1].config == {"id2label": {"0": "cat", "no": "2030-01-02"}}


def test_numbers_follow_yaml_1_1_in_typed_and_untyped_places(load):
    config = load(
        "models: [{model: a, seed: 007, config: {sizes: [007, 00, 010, 1:30]}}]\n"
        "tuning: {minutes: 1:30}\n"
    )
    assert (config.models[0].seed, config.tuning.minutes) == (7, 90)
    assert config.models[0].config == {"sizes": [7, 0, 8, 90]}


def test_a_run_reads_back_as_it_was_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run.start(load_config(DEFAULT_CONFIG))
    run.write(tmp_path / "run.json")
    read = Run.read(tmp_path / "run.json")
    assert read == run
    assert Export(read).limits() == Export(run).limits()


def test_the_reference_and_the_schema_follow_the_typed_models():
    docs = ROOT / "docs"
    page_text = runpy.run_path(str(docs / "write_config.py"))["page_text"]
    assert (docs / "config.md").read_text() == page_text(), "run make docs"
    assert (docs / SCHEMA_FILE).read_text() == schema_text(), "run make docs"


def example_configs():
    for path in (DEFAULT_CONFIG, STARTER):
        yield pytest.param(path.read_text(), id=path.name)
    for page in sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("README.md")]):
        for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
            yield pytest.param(block, id=page.name)


@pytest.fixture(scope="module")
def schema():
    content = json.loads(schema_text())
    jsonschema.Draft202012Validator.check_schema(content)
    return jsonschema.Draft202012Validator(content)


@pytest.mark.parametrize("example", list(example_configs()))
def test_every_example_in_the_manual_suits_the_loader_and_the_schema(example, schema):
    settings = yaml.safe_load(MODELS) | yaml.safe_load(example)
    check_config(settings)
    schema.validate(settings)


def test_the_schema_refuses_an_unknown_key(schema):
    with pytest.raises(jsonschema.ValidationError, match="trails"):
        schema.validate(yaml.safe_load(MODELS + "tuning: {trails: 3}"))


@pytest.mark.parametrize(
    "saved",
    [
        "```yaml\nmodels:\n  - model: timm:resnet18\n    seed: 3\n```\n",
        "models:\n\u00a0\u00a0-\u00a0model:\u00a0timm:resnet18\n    seed:\u00a03\n",
        "models:\n  - model: timm:resnet18\n\tseed: 3\n",
        "models:\n      - model: timm:resnet18\n\tseed: 3\n",
    ],
)
def test_a_config_copied_from_a_page_or_with_wide_tabs_reads(load, saved):
    (model,) = load(saved).models
    assert (model.model, model.seed) == ("timm:resnet18", 3)
