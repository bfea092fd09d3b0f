from dataclasses import fields

import pytest

from radixlm import ServerArgs, StartupError
from radixlm.cli import parse
from radixlm.config import resolve
from radixlm.config.yaml_file import read_options


def settings(line, *more):
    return resolve(parse(["serve", *line.split(), *more])[1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_config_file(tmp_path, encoding):
    path = tmp_path / "server.yaml"
    lines = "model: m", "port: 1", "revision: 1.10", "log_requests: yes", "json-model-override-args: {a: 1}", "tp: ~"
    path.write_text("\r\n".join(lines), encoding=encoding)
    assert settings("--port 2 --config", str(path))[0] == ServerArgs(
        model_path="m", port=2, revision="1.10", log_requests=True, json_model_override_args='{"a": 1}'
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot: 1", "did you mean --port"),
        ("tp: 1\ntp-size: 1", "second time on line 2"),
        ("- a", "flag: value"),
        ("\n", "sets nothing"),
        *((f"api-key: {value}", "'api-key' empty on line 1") for value in ("", "null", "~", "#hunter2")),
        ("admin_api_key: null", "empty on line 1"),
        ("ssl-certfile: null", "empty on line 1"),
        ("api-key: ''", "--api-key must not be empty"),
        ("api-key: ' '", "a space at one end"),
        ("api-key: |\n  hunter2\n", "a line break"),
        ("api-key: ${API_KEY}", "not substituted"),
        ("api-key: [hunter2]", "must be text"),
        ("api-key: *hunter2", "not YAML at line 1"),
        ("api-key: hunter2: 1", "not YAML at line 1"),
        ("allowed-private-media-hosts: [a, '']", "must not be empty"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, message):
    (tmp_path / "server.yaml").write_text(content)
    with pytest.raises(StartupError, match=message) as refusal:
        settings("m --config", str(tmp_path / "server.yaml"))
    assert "hunter2" not in str(refusal.value)


def test_no_setting_may_be_left_empty(tmp_path):
    for setting in fields(ServerArgs):
        (tmp_path / "server.yaml").write_text(f"{setting.name}:\n")
        with pytest.raises(StartupError, match=f"'{setting.name}' empty"):
            read_options(str(tmp_path / "server.yaml"))


def test_a_list_of_one_needs_no_brackets():
    assert resolve({"model": "m", "allowed-hosts": "llm.example"})[0].allowed_hosts == ("llm.example",)
