"""The torch back end: Triton kernels on NVIDIA GPUs, and plain PyTorch on any other device."""
