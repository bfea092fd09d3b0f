"""What the manual says can be held against the project without running anything. `test_running.py` runs it."""

import ast
import json
import re
import tomllib
from argparse import ArgumentParser
from dataclasses import MISSING, fields
from functools import cache
from importlib import import_module
from urllib.parse import urlsplit

import pytest
from manual import PAGES, ROOT, SHELLS

from radixlm import Engine, ServerArgs
from radixlm.cli import COMMANDS, parse
from radixlm.config import resolve
from radixlm.config.model_list import resolve_models
from radixlm.config.options import UNSUPPORTED, flag
from radixlm.config.yaml_file import read_options
from radixlm.server.app import ROUTERS

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
ROUTES = {re.sub(r"\{.*?\}", "{}", route.path) for routes in ROUTERS for route in routes.routes}
OTHER_PROGRAMS = ("docker", "kubectl", "sky", "echo", "export", "python -m sglang_router.")
OTHER_FLAGS = {"--cb-failure-threshold", "--cpus", "--cpuset-cpus", "--gpus", "--health-cmd", "--shm-size", "--strict"}
OTHER_FLAGS |= {"--kills"}  # of the soak

every_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


def names_in(cells):
    return [name for cell in cells for name in re.findall(r"`(?:await )?([\w-]+)", cell)]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


def check_files(words):
    for word in words:
        if re.match(r"(benchmarks|deploy|docs|examples|src|tests)/[\w./-]*(::|$)", word):
            assert (ROOT / word.partition("::")[0]).exists(), word


def check_command(command):
    """Every command is of one of these kinds. A new kind needs its own check."""
    check_files(command.words)
    match command.words:
        case _ if command.arguments is not None:
            name, options = parse(command.arguments)
            if name in ("serve", "warmup"):
                (resolve_models if "models" in options else resolve)(options)
        case ("curl", *rest):
            (url,) = (urlsplit(word if "://" in word else f"//{word}") for word in rest if ":30000/" in word)
            assert url.hostname in ("localhost", "127.0.0.1") and url.path in ROUTES
        case ("python", script, *rest) if script.endswith(".py"):
            assert flags_in(" ".join(rest)) <= flags_in((ROOT / script).read_text())
        case ("make", target, *_):
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M)
        case ("pip", "install", *rest):
            assert not any(word.startswith("radixlm") and "@" not in word for word in rest), "it is in no index"
            assert set(re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", " ".join(rest))))) <= EXTRAS
        case ("pytest", *rest):
            assert any(word.startswith("tests/") for word in rest)
        case _:
            assert str(command).startswith(OTHER_PROGRAMS), "this kind of command has no check"


@every_page
def test_every_block_is_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secrets.yaml").write_text("api-key: KEY")
    for block in page.blocks:
        print(block.place)
        if block.language in SHELLS:
            for command in block.commands:
                print(command)
                check_command(command)
        elif block.language == "python":
            ast.parse(block.text)
        elif block.language == "json":
            objects = [block.text] if block.text.startswith("{\n") else block.text.splitlines()
            assert all(isinstance(json.loads(each), dict) for each in objects)
        elif block.language == "toml":
            assert tomllib.loads(block.text)
        elif block.language == "yaml" and "\nmodels:" in f"\n{block.text}":
            (tmp_path / "models.yaml").write_text(block.text)
            assert not resolve_models(read_options("models.yaml"))[1]
        elif block.language == "yaml":
            (tmp_path / "flags.yaml").write_text(block.text)
            args, notices = resolve({"model_path": "MODEL"} | read_options("flags.yaml"))
            assert args != ServerArgs(model_path="MODEL") and not notices
        else:
            assert block.language == "text", "name the block's language; a diagram's or an output's is text"
            assert not re.search(r"^(radixlm|python|curl) ", block.text, re.M), "commands go in a sh block"


@every_page
def test_links_lead_somewhere(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            path = (page.path.parent / link.path).resolve() if link.path else page.path.resolve()
            assert path.exists(), link.geturl()
            if link.fragment:
                assert link.fragment in PAGES[path.relative_to(ROOT.resolve()).as_posix()].anchors, link.geturl()


def test_the_readme_leads_to_every_page():
    assert PAGES.keys() - set(PAGES["README.md"].links) == {"README.md"}


@cache
def list_flags():
    """Those of every command, and of the scripts."""
    parser = ArgumentParser(conflict_handler="resolve")
    for _, module in COMMANDS.values():
        if module:
            import_module(f"radixlm.tools.{module}").add_flags(parser)
    scripts = " ".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    return parser._option_string_actions.keys() | flags_in(scripts) | OTHER_FLAGS


@every_page
def test_the_flags_and_files_in_the_prose_exist(page):
    for span in page.spans:
        check_files(span.split())
        for name in flags_in(span):
            assert any(known.startswith(name) for known in list_flags()), name
        if re.fullmatch(r"[a-z_/]+/\w+\.py", span):
            assert any((folder / span).exists() for folder in (ROOT, ROOT / "src/radixlm", page.path.parent)), span


def test_the_flags_defaults_are_true():
    shown = {
        names_in(row[:1])[0]: row[1].strip("`") for row in PAGES["docs/flags.md"].rows() if row[0].startswith("`--")
    }
    for setting in fields(ServerArgs):
        default, name = setting.default, flag(setting.name)
        if type(default) in (int, float):
            assert float(shown[name]) == default, name
        elif default not in (None, False, MISSING, "{}"):
            assert shown[name] == default, name


def test_the_flags_that_are_called_refused_are():
    listed = PAGES["docs/flags.md"].text.partition("names it:")[2].partition("A value")[0]
    assert flags_in(listed) == set(map(flag, UNSUPPORTED))


def test_every_route_is_documented():
    spans = " ".join(span for page in PAGES.values() for span in page.spans)
    assert ROUTES - {"/page/{}"} <= set(re.findall(r"/[\w/.{}]*", re.sub(r"\{.*?\}", "{}", spans)))


def test_every_extra_is_documented():
    assert set(names_in(row[0] for row in PAGES["docs/install.md"].rows("Extras"))) == EXTRAS


@pytest.mark.parametrize("name", re.findall(r"^## `(.*)`", PAGES["docs/api.md"].text, re.M))
def test_the_listed_names_are_the_exported_ones(name):
    module = import_module(name)
    listed = names_in(row[0] for row in PAGES["docs/api.md"].rows(f"`{name}`"))
    assert sorted(listed) == sorted(module.__all__)
    assert all(hasattr(module, each) for each in listed)


def test_the_listed_methods_are_the_engines():
    listed = names_in(row[0] for row in PAGES["docs/engine.md"].rows("Methods"))
    assert sorted(listed) == sorted(["server_args", *(name for name in dir(Engine) if not name.startswith("_"))])
