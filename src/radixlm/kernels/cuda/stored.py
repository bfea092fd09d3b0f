"""`Stored` for CUDA, where a matrix of floats is laid out as in plain PyTorch."""

from radixlm.kernels.stored import Stored

CudaStored = Stored
