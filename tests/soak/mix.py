"""What the soak sends. A round's requests depend only on the seed and the round's number."""

import json
from dataclasses import dataclass, field
from functools import cache

from seeing import as_uri, noise

ROUTES = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
GENERATE, COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
FIXED, SWAPPED, FLEETING = ("a", "b"), "swapped", ("c", "d")  # adapters: see `Soak` for their lives
CONDUCTS = {"reads": 14, "reads slowly": 1, "aborts": 1, "disconnects": 2, "is malformed": 2, "is mangled": 1}
NUM_PICTURES = 24
EOS = 257
WORDS = ("the ", "river ", "runs ", "past ", "an ", "old ", "mill, ", "à ", "côté ", "水車 ", "🌊 ", "\n")
JUNK = (None, True, -1, 0, 0.5, 10**30, "", "junk", [], [[]], [None], [-1], {}, {"type": 1}, ["junk", 2])


@dataclass
class Ask:
    path: str
    body: dict
    conduct: str = "reads"  # the client's
    delay: float = 0.0  # seconds: of a slow reader's pause, or before a client gives up a reply that is not streamed
    features: set = field(default_factory=set)
    raw: bytes | None = None  # sent in place of the body

    def nudged(self, biases):
        """The same request, with these added to its logits."""
        params = self.body.get("sampling_params", self.body)
        own = params.get("logit_bias", {})
        params = params | {"logit_bias": {token: bias + own.get(token, 0) for token, bias in biases.items()}}
        return Ask(self.path, self.body | {"sampling_params": params} if self.path == GENERATE else params)


def make_round(rng, count, has_pictures, num_words=(4, 30)):
    openings = [_words(rng, rng.randrange(*num_words)) for _ in range(4)]  # which requests share
    asks = []
    while len(asks) < count:
        conduct = rng.choices(list(CONDUCTS), CONDUCTS.values())[0]
        earlier = [ask for ask in asks if ask.conduct == "reads"]
        if conduct == "reads" and earlier and rng.random() < 0.15:  # the first reply is then a perfect draft
            asks.append(rng.choice(earlier))
            continue
        ask = _make_ask(rng, conduct, rng.choice(openings) + _words(rng, rng.randrange(1, 12)), has_pictures)
        if conduct == "is malformed":
            _break(rng, ask)
        elif conduct == "is mangled":
            fields = rng.choice([ask.body, ask.body.get("sampling_params", ask.body)])
            fields[rng.choice(list(fields))] = rng.choice(JUNK)
        asks.append(ask)
    return asks


def make_witness(text):
    """A request whose hit shows what the cache has kept."""
    return Ask(GENERATE, {"text": text, "stream": False, "sampling_params": {"top_k": 1, "max_new_tokens": 8}})


def _make_ask(rng, conduct, text, has_pictures):
    quits = conduct in ("aborts", "disconnects")
    # Anthropic's protocol can only report an abort as a 503.
    path = rng.choice([GENERATE, *ROUTES[: -1 if conduct == "aborts" else None]])
    features = {path}

    def uses(feature, chance, is_possible=True):
        if is_used := is_possible and rng.random() < chance:
            features.add(feature)
        return is_used

    is_long = quits or conduct == "reads slowly"
    params = _sampling(rng) | {"ignore_eos": is_long}
    limit, seed = 300 if quits else 150 if is_long else rng.choice([1, 8, 24, 48, 96]), rng.getrandbits(40)
    body = {"stream": uses("stream", 1 if conduct == "reads slowly" else 0.6)}
    if uses("n > 1", 0.2, path in (GENERATE, COMPLETIONS, CHAT)):
        params["n"] = rng.randrange(2, 5)
        if uses("wide call", 0.15):  # more samples than the server has slots
            params["n"], limit = rng.randrange(17, 40), limit if quits else min(limit, 24)
    if uses("ambiguous grammar", 0.03, not is_long):  # each token costs the parser more than the last
        params["ebnf"] = "root ::= root root | [a-z ]"
        params["logit_bias"] = {str(EOS): -100}
    elif uses("grammar", 0.25, not is_long):
        params |= _grammar(rng)
    elif uses("stop string", 0.2, not is_long):
        params["stop_sequences" if path == MESSAGES else "stop"] = rng.sample(["e", "Q", "7", "ab", "é"], 2)
    if uses("adapter", 0.4):
        body["lora_path"] = rng.choice([*FIXED, SWAPPED, *FLEETING])
    picture = (
        _picture(rng.randrange(NUM_PICTURES)) if uses("picture", 0.3, has_pictures and path != COMPLETIONS) else ""
    )
    has_logprobs = uses("logprobs", 1 if conduct == "reads slowly" else 0.4, path in (GENERATE, COMPLETIONS, CHAT))
    scores_prompt = uses("prompt logprobs", 0.3, has_logprobs and path != CHAT and not picture)
    num_top = 128 if uses("many logprobs", 0.1, has_logprobs and "wide call" not in features) else 3

    if path == GENERATE:
        body |= {"text": "<image>" + text, "image_data": picture} if picture else {"text": text}
        body |= {"return_logprob": has_logprobs, "top_logprobs_num": num_top, "logprob_start_len": scores_prompt - 1}
        body["sampling_params"] = params | {"max_new_tokens": limit, "sampling_seed": seed}
    else:
        body |= params | {"max_output_tokens" if path == RESPONSES else "max_tokens": limit, "seed": seed}
        body |= make_prompt(path, text, picture)
    if path == COMPLETIONS and has_logprobs:
        body |= {"logprobs": num_top, "echo": scores_prompt}
    elif path == CHAT and has_logprobs:
        body |= {"logprobs": True, "top_logprobs": num_top}
    return Ask(path, body, conduct, rng.uniform(0, 1.0 if conduct == "reads slowly" else 0.3), features)


def make_prompt(path, text, picture=""):
    if path == COMPLETIONS:
        return {"prompt": text}
    shown = {
        CHAT: {"type": "image_url", "image_url": {"url": picture}},
        RESPONSES: {"type": "input_image", "image_url": picture},
        MESSAGES: {"type": "image", "source": {"type": "base64", "data": picture.partition(",")[2]}},
    }[path]
    said = {"type": "input_text" if path == RESPONSES else "text", "text": text}
    messages = [{"role": "user", "content": [shown, said] if picture else text}]
    # Stored responses take memory by design, up to their limit.
    return {"input": messages, "store": False} if path == RESPONSES else {"messages": messages}


def _sampling(rng):
    extras = {"top_k": 20, "top_p": 0.9, "min_p": 0.05, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    extras["logit_bias"] = {str(rng.randrange(256)): 2.0}
    chosen = {name: value for name, value in extras.items() if rng.random() < 0.15}
    return {"temperature": rng.choice([0, 0.7, 1, 1]), **chosen}


def _grammar(rng):
    number = rng.randrange(400)  # more grammars than stay compiled
    properties = {f"name_{number}": {"type": "string", "maxLength": 8}, "is_old": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return rng.choice(
        [
            {"json_schema": schema},
            {"regex": f"[a-z]{{3,12}} is number {number}, and [0-9]{{2,30}}"},
            {"ebnf": f'root ::= "(" root ")" | "{number}" [+-] root | "x"'},
        ]
    )


def _break(rng, ask):
    """Give it one fault that the server must refuse."""
    body, params = ask.body, ask.body.get("sampling_params", ask.body)
    prompt = "text" if ask.path == GENERATE else next(iter(make_prompt(ask.path, "")))
    too_long, damaged = "long " * 2000, _picture(0)[:122]
    match rng.randrange(8):
        case 0:
            ask.raw = (whole := json.dumps(body).encode())[: rng.randrange(len(whole))]
        case 1:
            ask.raw = rng.randbytes(rng.randrange(1, 4000))
        case 2:
            params |= rng.choice([{"temperature": -1}, {"top_p": 2}, {"logit_bias": {"99999": 1}}, {"n": 0}])
        case 3:
            params["regex"] = "(never closed"
        case 4:
            body["lora_path"] = "nobody"
        case 5:
            body |= {"text": too_long} if ask.path == GENERATE else make_prompt(ask.path, too_long)
        case 6 if ask.path == GENERATE:
            body |= {"text": "<image>", "image_data": damaged}
        case 6 if ask.path != COMPLETIONS:
            body |= make_prompt(ask.path, "what?", damaged)
        case _:
            body[prompt] = 7


def _words(rng, count):
    return "".join(rng.choices(WORDS, k=count))


@cache
def _picture(number):
    return as_uri(noise(number, 12 + number, 40 - number))
