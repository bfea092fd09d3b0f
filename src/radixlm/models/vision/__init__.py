"""Vision-language models. Each is a text family plus a vision tower, which encodes pictures and video."""
