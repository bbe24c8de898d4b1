"""Checks and times the CUDA layer through PyTorch tensors. Run it with tools/check_gpu.sh."""
