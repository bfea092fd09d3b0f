import gc
import threading
import weakref
from array import array

from tokenizers import Tokenizer

from radixlm.grammar.compiler import GrammarCompiler
from radixlm.types import Grammar, Request


def test_a_cached_grammar_keeps_no_matcher_alive(tiny_llama):
    tokenizer, is_done = Tokenizer.from_file(str(tiny_llama / "tokenizer.json")), threading.Event()
    compiler = GrammarCompiler(tokenizer, 258, is_done.set, jumps=True)
    result = compiler.submit(Request("a", array("i", [1])), Grammar("%llguidance {}\nstart: /a+/\n", "regex", (257,)))
    compiler.poll(1)
    matcher = weakref.ref(compiler._started["a"][2])
    assert is_done.wait(120)
    compiler.poll(1)
    assert result.done()
    compiler._building.shutdown()
    gc.collect()
    assert matcher() is None
    compiler.close()
