import gguf
import torch


def can_widen(t):
    return True


def decode(t, b):
    return None


def widen(t, b):
    return torch.from_numpy(gguf.dequantize(b.numpy(), gguf.GGMLQuantizationType[t]))
