import functools
import hashlib
import http.server
import re
import threading
from pathlib import Path

import pytest
import yaml

from glyphscope import InputError
from glyphscope.config.dataset import DatasetSettings
from glyphscope.config.fields import Settings, validate_yaml_file
from glyphscope.io.presets import download_files
from glyphscope.pipeline.sources import Sources
from glyphscope.sections.config import resolve_config
from studies import prepare_study

ROOT = Path(__file__).parents[1]


def parse_config(text):
    return resolve_config(yaml.safe_load(text))[0]


def test_shipped_configs_are_valid_and_default_config_matches_model_defaults():
    configs = {
        path.stem: parse_config(path.read_text()) for path in (ROOT / "config").glob("*.yaml")
    }
    assert configs["config"].model_dump() == parse_config("{}").model_dump()
    assert [dataset.preset for dataset in configs["papers"].datasets] == ["mnist", "notmnist-small"]
    assert configs["nist"].datasets[0].members == "xnist-*"


def test_every_setting_is_documented():
    documentation = (ROOT / "docs" / "settings.md").read_text()
    names = set(DatasetSettings.model_fields)
    for name, field in type(parse_config("{}")).model_fields.items():
        is_section = isinstance(field.default, Settings)
        names |= (
            {f"{name}.{key}" for key in field.annotation.model_fields} if is_section else {name}
        )
    assert names == set(re.findall(r"^\| `([\w.]+)` \|", documentation, re.MULTILINE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fractoins: [0.1]", "no setting `fractoins`; did you mean `fractions`"),
        ("fractions: [10]", r"fractions\[0\]: .* 1 \(got 10\)"),
        ("k: many", "^k: "),
        ("k: yes", "^k: .*quotes"),
        ("analyses: [forcast]", r"analyses\[0\]: .*'forecast'"),
        ("datasets: {name: a, path: b}", "^datasets: .*list"),
        ("datasets: [{name: a}]", "needs a `path` or a `preset`"),
        ("datasets: [{name: a, Path: b}]", "did you mean `path`"),
        ("datasets: [{name: ../a, path: b}]", r"datasets\[0\].name"),
        ("datasets: [{name: published, path: b}]", r"datasets\[0\].name"),
        ("datasets: [{name: a, path: b}, {name: A, path: c}]", "two are called"),
        ("datasets: [{name: a, path: b, relabel: {no: x}}]", "quotes"),
        ("classifiers: {models: {logistic: {c: [1]}}}", "did you mean `C`"),
        ("classifiers: {models: {forest: {}}}", "needs an `estimator`"),
    ],
)
def test_invalid_setting_raises_a_one_line_error(text, message):
    with pytest.raises(InputError, match=message) as raised:
        parse_config(text)
    assert "\n" not in str(raised.value)


def test_strings_and_null_are_coerced():
    text = "{fractions: [1, 1e-3, '0.1', 0.1], seeds: '1, 0', k: '20', figures: null}"
    assert (
        parse_config(text).model_dump()
        == parse_config("{fractions: [0.001, 0.1], seeds: [0, 1]}").model_dump()
    )


def test_dataset_overrides_its_preset_and_the_shared_settings():
    text = "normalise: {size: 16, fit: frame}\n"
    text += "datasets: [{name: a, preset: emnist-letters, size: 24}]"
    [dataset] = parse_config(text).datasets
    assert (dataset.size, dataset.fit, dataset.transpose) == (24, "frame", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k: 5\nseeds: [0]\nk: 7", "line 3: `k` is set twice"),
        ("datasets: [{relabel: {a: 007}}]", "reads 007 as the number 7"),
        ("k: 010", "reads 010 as the number 8"),
        ("k: [5", "not valid YAML"),
    ],
)
def test_ambiguous_yaml_is_rejected(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        validate_yaml_file(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("user_mapping", "digits", "merged"),
    [
        ("{}", "0123456789", {}),
        ("{'9': '4', '0': null}", "-123456784", {"9": "4", "0": None}),
        ("{'10': '4', '1': '0'}", "0123456784", {"9": "4"}),  # keys are the source files' labels
    ],
)
def test_user_relabel_is_composed_with_preset_relabel(user_mapping, digits, merged):
    [dataset] = parse_config(
        f"datasets: [{{name: a, preset: usps, relabel: {user_mapping}}}]"
    ).datasets
    assert "".join(new or "-" for new in dataset.relabel.values()) == digits
    assert list(dataset.relabel) == [str(label) for label in range(1, 11)]
    assert Sources(dataset).get_label_settings()["merged"] == merged


def test_cli_overwrites_only_an_unedited_generated_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.csv").touch()
    Path("other.csv").touch()
    prepare_study("other.csv")
    [defaults, config] = prepare_study(
        "one.csv", dataset_options=[{"labels": "last", "encoding": "gbk"}]
    ).configs
    expected_dataset = {
        "name": "one",
        "path": str(tmp_path / "one.csv"),
        "labels": "last",
        "encoding": "gbk",
    }
    assert yaml.safe_load(config.read_text()) == {"datasets": [expected_dataset]}
    config.write_text(edited := config.read_text() + "k: 5\n")
    assert prepare_study("one.csv").configs == prepare_study().configs == [defaults, config]
    with pytest.raises(InputError, match="left alone"):
        prepare_study("other.csv")
    assert config.read_text() == edited


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The URL of a local server with a `good` mirror, and a `bad` one with corrupt content."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for mirror, content in ("good", b"glyphs"), ("bad", b"<html>"):
        (tmp_path / mirror).mkdir()
        (tmp_path / mirror / "set.gz").write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def test_download_tries_each_mirror_and_then_uses_the_cache(tmp_path, server):
    checksums = {"set.gz": f"md5:{hashlib.md5(b'glyphs').hexdigest()}"}
    cache_directory = tmp_path / "cache"
    with pytest.raises(
        InputError,
        match=f"could not download {server}/gone/set.gz.*Put that file.*{cache_directory}",
    ):
        download_files(checksums, [f"{server}/gone/", f"{server}/bad/"], cache_directory)
    assert not (cache_directory / "set.gz").exists()
    download_files(
        checksums, [f"{server}/{mirror}/" for mirror in ("gone", "bad", "good")], cache_directory
    )
    download_files(checksums, [f"{server}/gone/"], cache_directory)
    assert (cache_directory / "set.gz").read_bytes() == b"glyphs"
