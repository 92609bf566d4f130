"""Imported once by the process that ranks fork from, so that none of them loads torch or a kernel again."""

import torch
import torch._dynamo
import torch.distributed.fsdp

import sparseloco

torch.set_num_threads(1)  # a fork would lose OpenMP's threads
for dtype in (torch.float32, torch.bfloat16):
    tensors = {"w": torch.ones(3, dtype=dtype)}
    payload = sparseloco.Compressor({"w": (3,)}).compress(tensors)
    sparseloco.apply(tensors, [payload])
    sparseloco.decompress(payload, {"w": (3,)})
