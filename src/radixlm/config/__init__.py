"""The engine's settings, named as SGLang names its flags."""

from radixlm.config.args import ServerArgs
from radixlm.config.compat import resolve

__all__ = ["ServerArgs", "resolve"]
