"""Drops the oldest messages of a conversation that leaves no room for a reply."""

from bisect import bisect_left

from msgspec import structs

from radixlm.engine.frontend import Frontend
from radixlm.errors import RequestError
from radixlm.server.chat import ChatBody, ChatPipeline
from radixlm.text.messages import Conversation

REPLY_SHARE = 8  # one part in so many of the context is kept free, unless the request's token limit is lower


def drop_oldest(frontend: Frontend, body: ChatBody, conversation: Conversation, length: int) -> Conversation:
    """Fits it and a reply into `length` tokens.

    System messages and the last user message stay, and so does the call of every result that stays.
    """
    messages, limit = conversation.messages, "max_new_tokens" in body.sampling.given_as and body.sampling.max_new_tokens
    room = length - min(limit or length, length // REPLY_SHARE)
    asked = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)

    def without_first(count: int) -> Conversation:
        kept = [m for at, m in enumerate(messages) if at >= count or at == asked or m.role in ("system", "developer")]
        return structs.replace(conversation, messages=kept)

    def fits(count: int) -> bool:
        try:
            return ChatPipeline(frontend, body, without_first(count)).make_requests().num_prompt_tokens <= room
        except RequestError as error:
            if error.is_overflow:
                return False
            raise

    if fits(0):
        return conversation
    # A cut lies before a question, or before a step of the work on the last one.
    cuts = [at for at, each in enumerate(messages) if each.role == ("user" if at <= asked else "assistant")] or [0]
    return without_first(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])
