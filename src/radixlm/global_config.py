"""The frontend language's process-wide settings, where SGLang's users look for them."""

from dataclasses import dataclass
from typing import Any


@dataclass
class GlobalConfig:
    default_backend: Any = None
    verbosity: int = 0  # 2 prints each program's text when it ends
    skip_special_tokens_in_output: bool = True
    spaces_between_special_tokens_in_out: bool = True
    enable_precache_with_tracing: bool = True
    enable_parallel_encoding: bool = True  # chooses how SGLang joins forks; a join here makes no calls either way


global_config = GlobalConfig()
