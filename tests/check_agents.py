"""Codex CLI, Claude Code and OpenCode work against a real server, with the settings on docs/agents.md.

`make test-agents` installs them and runs this. The model has Granite 4.0's tokenizer and chat template but random
weights, and its replies are dictated. Each agent gets an empty environment and a scratch home, and talks only to a
relay on loopback, which records the exchanges and refuses to proxy anything else.
"""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest
from manual import PAGES, ROOT
from PIL import Image
from serving import serve
from tiny import make_checkpoint
from transformers import AutoTokenizer

PROGRAMS = Path(os.environ.get("RADIXLM_AGENTS", ROOT / ".venv/agents")) / "node_modules/.bin"
TOKENIZER = "ibm-granite/granite-4.0-350m"
BEFORE, AFTER = 'The sky is "grey" ☁\n', 'The sky is "blue" ☀\n'
TASK, ANSWER = "Read sky.txt, make the sky blue, and say what you did.", "The sky is blue now."
PATCH = f"*** Begin Patch\n*** Update File: sky.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
# What the last request of each scenario must hold, which shows that the agent has run the calls of `steps`.
HISTORY = {
    "codex": ('"namespace": "goals"', "remainingTokens", '"input_image"'),
    "codex --model gpt-5.5": ('"tool_search_output"', '"custom_tool_call_output"'),
    "codex --model gpt-6.3-astra": ('"additional_tools"', '"custom_tool_call_output"', "agent_status"),
    "claude": ('"tool_reference"', '"type": "image"'),
    "opencode": ('"tool_call_id"',),
}


class Exchange(NamedTuple):
    body: dict
    status: int
    reply: str

    def count(self, *names):
        return next((int(found[-1]) for name in names if (found := re.findall(rf'"{name}":(\d+)', self.reply))), 0)

    @property
    def num_cached(self):
        return self.count("cached_tokens", "cache_read_input_tokens")

    @property
    def num_prompt(self):
        return self.count("prompt_tokens", "input_tokens") + self.count("cache_read_input_tokens")

    @property
    def overflowed(self):
        return self.status == 400 and "context_length_exceeded" in self.reply


def has_tools(body):
    """Requests without tools are for titles and the like."""
    return bool(body.get("tools")) or '"additional_tools"' in json.dumps(body.get("input"))


@contextmanager
def relay(server, dictate):
    """Yields its URL and the exchanges so far, from which `dictate` chooses the next reply."""
    exchanges = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = dictate([each for each in exchanges if has_tools(each.body)]) if has_tools(body) else "The sky"
            sent, received = body | {"chat_template_kwargs": {"dictated": reply}}, b""
            with server.http.stream("POST", self.path, json=sent) as response:
                exchanges.append(Exchange(body, response.status_code, ""))
                index = len(exchanges) - 1
                self.send_response(response.status_code)
                self.send_header("Content-Type", response.headers["Content-Type"])
                self.end_headers()
                for chunk in response.iter_bytes():
                    received += chunk
                    exchanges[index] = exchanges[index]._replace(reply=received.decode(errors="replace"))
                    self.wfile.write(chunk)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", exchanges
        finally:
            listener.shutdown()


class Agent:
    """Set up from its section of the page. `omit` leaves out the settings that match it."""

    def __init__(self, name, url, folder, omit="(?!)"):
        self.name, self.home, self.work = name, folder / "home", folder / "work"
        self.work.mkdir()
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "NO_PROXY": "127.0.0.1"}
        self.env |= {"HTTP_PROXY": url, "HTTPS_PROXY": url}
        language = {"codex": "toml", "claude": "sh", "opencode": "json"}[name]
        (block,) = (
            block for block in PAGES["docs/agents.md"].blocks if block.language == language and ":30000" in block.text
        )
        settings = re.sub(omit, "", block.text.replace("http://127.0.0.1:30000", url))
        path = self.home / {"codex": ".codex/config.toml", "opencode": ".config/opencode/opencode.json"}.get(name, "x")
        path.parent.mkdir(parents=True)
        if name == "claude":
            self.env |= dict(re.findall(r"export (\w+)=(.*)", settings))
        else:
            path.write_text(settings)
        if name == "opencode":
            self.env |= {
                f"OPENCODE_DISABLE_{what}": "1" for what in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
            }

    def run(self, prompt, *flags, resumes=False):
        words = {
            "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", *flags]
            + ["resume", "--last"] * resumes,
            "claude": ["--permission-mode", "acceptEdits", *flags, *["--continue"] * resumes, "-p"],
            "opencode": ["run", *flags, *["--continue"] * resumes],
        }[self.name]
        command = [PROGRAMS / self.name, *words, prompt]
        done = subprocess.run(
            command, env=self.env, cwd=self.work, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=400
        )
        print(done.stdout[-2000:], done.stderr[-2000:])
        return done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 32768}
    folder = make_checkpoint(tmp_path_factory.mktemp("dictated"), **shape)
    tokenizer.save_pretrained(folder)
    with serve(folder, "--max-total-tokens", 200_000, program=[ROOT / "tests/dictation.py"]) as server:
        yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def steps(scenario, work):
    """The calls with which the model reads the file, does what its agent's history is known for, and edits it."""
    file, picture = str(work / "sky.txt"), str(work / "sky.png")
    read_in_shell = call("exec_command", cmd="cat sky.txt")
    return {
        "codex": [
            read_in_shell,
            call("goals.get_goal"),
            call("view_image", path=picture),
            call("exec_command", cmd=f"printf '%s' '{AFTER}' > sky.txt"),
        ],
        "codex --model gpt-5.5": [
            read_in_shell,
            call("tool_search", query="close an agent", limit=1),
            call("apply_patch", input=PATCH),
        ],
        "codex --model gpt-6.3-astra": [
            call("exec", input='text((await tools.exec_command({cmd: "cat sky.txt"})).output);'),
            call("collaboration.list_agents"),
            call("exec", input=f"const patch = {json.dumps(PATCH)};\ntext(await tools.apply_patch(patch));"),
        ],
        "claude": [
            call("Read", file_path=file),
            call("ToolSearch", query="select:CronList", max_results=1),
            call("CronList"),
            call("Read", file_path=picture),
            call("Edit", file_path=file, old_string=BEFORE, new_string=AFTER),
        ],
        "opencode": [
            call("read", filePath=file),
            call("read", filePath=picture),
            call("edit", filePath=file, oldString=BEFORE, newString=AFTER),
        ],
    }[scenario.removesuffix(" --model opus")]


@pytest.mark.parametrize(
    "scenario",
    ["codex", "codex --model gpt-5.5", "codex --model gpt-6.3-astra", "claude", "claude --model opus", "opencode"],
)
def test_an_agent_reads_edits_and_answers_from_the_cache(server, scenario, tmp_path):

    name, *flags = scenario.split()
    script = [*steps(scenario, tmp_path / "work"), ANSWER, "You are welcome."]
    server.http.post("/flush_cache").raise_for_status()
    with relay(server, lambda turns: script[len(turns)]) as (url, exchanges):
        agent = Agent(name, url, tmp_path)
        (agent.work / "sky.txt").write_text(BEFORE)
        Image.new("RGB", (32, 32)).save(agent.work / "sky.png")
        answers = agent.run(TASK, *flags), agent.run("Thank you.", *flags, resumes=True)
    turns = [each for each in exchanges if has_tools(each.body)]
    assert [each.reply[:500] for each in exchanges if each.status != 200] == [], server.log()[-3000:]
    assert len(turns) == len(script) and ANSWER in answers[0] and script[-1] in answers[1]
    assert "grey" not in json.dumps(turns[0].body) and "grey" in json.dumps(turns[1].body)
    assert (agent.work / "sky.txt").read_text() == AFTER
    assert all(mark in json.dumps(turns[-1].body) for mark in HISTORY[scenario.removesuffix(" --model opus")])
    shares = [each.num_cached / each.num_prompt for each in turns[1:]]
    print(f"{scenario}: {len(turns)} turns, first prompt {turns[0].num_prompt} tokens, least cached {min(shares):.1%}")
    assert min(shares) >= 0.9, [(each.num_cached, each.num_prompt) for each in turns]


@pytest.mark.parametrize("name", ["codex", "claude", "opencode"])
def test_an_agent_recovers_from_a_prompt_that_is_too_long(server, name, tmp_path):
    def dictate(turns):
        if len(turns) > 5 or any(each.overflowed for each in exchanges):
            return "<summary>The logs were read.</summary>"
        file = str(tmp_path / f"work/{len(turns)}.log")
        reads = {"codex": call("exec_command", cmd=f"cat {file}"), "claude": call("Read", file_path=file)}
        return reads.get(name, call("read", filePath=file))

    with relay(server, dictate) as (url, exchanges):
        # Codex compacts only if it knows the context. The others are not told it, so they run into its end.
        agent = Agent(name, url, tmp_path, omit=r'.*MAX_\w+_TOKENS.*|"limit": \{.*?\}')
        for number, length in enumerate([70, *[700] * 5]):  # so that even Codex's request for a summary is too long
            (agent.work / f"{number}.log").write_text("".join(f"{number} 1 2 3 4 5 6 {n}\n" for n in range(length)))
        answer = agent.run("Read the logs.")
    print(name, [each.num_prompt or each.status for each in exchanges])
    assert any(each.overflowed for each in exchanges) and "The logs were read." in answer
    assert all(each.status == 200 or each.overflowed for each in exchanges)
