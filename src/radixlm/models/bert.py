"""BERT, RoBERTa and XLM-RoBERTa, for embeddings and classification. The last two number positions differently."""

from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.operands import Heads
from radixlm.layers import MLP, Attention, LayerNorm, NoRope, VocabEmbedding
from radixlm.layers.encoder import BertEncoder, EncoderBlock
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models.family import Family, find_activation, require

NAMES = WeightNames(
    {
        "embedding": ("embeddings.word_embeddings",),
        "positions": ("embeddings.position_embeddings",),
        "segments": ("embeddings.token_type_embeddings",),
        "norm": ("embeddings.LayerNorm",),
        "blocks.{}.mixer.qkv": tuple(f"encoder.layer.{{}}.attention.self.{p}" for p in ("query", "key", "value")),
        "blocks.{}.mixer.out": ("encoder.layer.{}.attention.output.dense",),
        "blocks.{}.mixer_norm": ("encoder.layer.{}.attention.output.LayerNorm",),
        "blocks.{}.ffn.up": ("encoder.layer.{}.intermediate.dense",),
        "blocks.{}.ffn.down": ("encoder.layer.{}.output.dense",),
        "blocks.{}.ffn_norm": ("encoder.layer.{}.output.LayerNorm",),
    },
    prefixes={"": ("bert.", "roberta.")},
    unread=("*pooler.dense.*", "cls.*", "lm_head.*", "*embeddings.position_ids", "*embeddings.token_type_ids"),
)


def bert(c: Any) -> BertEncoder:
    require(c, position_embedding_type="absolute", is_decoder=False)
    hidden, num_heads = c.hidden_size, c.num_attention_heads
    if hidden % num_heads:
        raise StartupError("hidden_size must be a multiple of num_attention_heads; fix config.json")
    heads = Heads(num_heads, num_heads, hidden // num_heads, (hidden // num_heads) ** -0.5, two_way=True)

    def block() -> EncoderBlock:
        mixer = replace(Attention.of(hidden, heads, bias=True, out_bias=True), rope=None)
        ffn = MLP.of(hidden, c.intermediate_size, find_activation(c.hidden_act), bias=True)
        return EncoderBlock(mixer, ffn, LayerNorm(hidden, c.layer_norm_eps), LayerNorm(hidden, c.layer_norm_eps))

    return BertEncoder(
        embedding=VocabEmbedding(hidden, (c.vocab_size,)),
        positions=VocabEmbedding(hidden, (c.max_position_embeddings,)),
        segments=VocabEmbedding(hidden, (c.type_vocab_size,)),
        rope=NoRope(c.max_position_embeddings),
        blocks=[block() for _ in range(c.num_hidden_layers)],
        norm=LayerNorm(hidden, c.layer_norm_eps),
        head=None,
    )


def roberta(c: Any) -> BertEncoder:
    pad = c.pad_token_id
    if not isinstance(pad, int) or not 0 <= pad < c.max_position_embeddings - 2:
        raise StartupError("this model numbers its positions from pad_token_id, which is unfit; fix config.json")
    return replace(bert(c), pad_token_id=pad, rope=NoRope(c.max_position_embeddings - pad - 1))


FAMILIES = {
    stem + task: family
    for stem, family in {
        "Bert": Family("bert", bert, NAMES),
        "Roberta": Family("roberta", roberta, NAMES),
        "XLMRoberta": Family("xlm-roberta", roberta, NAMES),
    }.items()
    for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
}
