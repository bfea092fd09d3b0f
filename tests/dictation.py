"""`radixlm serve`, for a model with random weights that writes what `chat_template_kwargs.dictated` says.

All else is the real server. If a request has a grammar of its own, the dictated reply must satisfy that grammar.
"""

from functools import cache

from llguidance import LLMatcher

from radixlm.cli import run_command
from radixlm.engine.frontend.sampling_params import Constraint
from radixlm.grammar.builder import LARK
from radixlm.grammar.vocabulary import Vocabulary
from radixlm.server.chat import ChatPipeline

undictated = ChatPipeline._final_params


@cache
def vocabulary_of(frontend):
    return Vocabulary(frontend.tokenizer.backend, frontend.ready.vocab_size, [frontend.tokenizer.eos_token_id])


def dictated(pipeline):
    params, frontend, text = undictated(pipeline), pipeline._frontend, pipeline._body.chat_template_kwargs["dictated"]
    if params.ebnf:
        matcher = LLMatcher(vocabulary_of(frontend).trie, params.ebnf)
        (token_ids,) = frontend.tokenizer.encode([text], add_special_tokens=False)
        assert matcher.consume_tokens(token_ids) and matcher.is_accepting(), matcher.get_error()
    grammar = f"{LARK}start: {frontend.input_processor.resolver.grammars.literal(text)}"
    return params.with_constraint(Constraint("dictated", "ebnf", grammar))


if __name__ == "__main__":
    ChatPipeline._final_params = dictated
    run_command("serve")
