"""The engine's settings, under the names of SGLang's flags."""

from radixlm.config.args import ServerArgs
from radixlm.config.compat import resolve

__all__ = ["ServerArgs", "resolve"]
