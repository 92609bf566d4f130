"""Compiling SparseLoCo's kernels ahead of time. At first use it would take seconds out of a window."""

import torch

import sparseloco


def compile_kernels(layout: sparseloco.Layout, k: int, device: str) -> None:
    """Compress, read and apply an update of one segment of each shape, on the host and on the device."""
    shapes = {str(shape): shape for shape in _first_segments(layout)}
    generator = torch.Generator().manual_seed(0)
    for place in dict.fromkeys(["cpu", device]):
        params = {name: torch.randn(shape, generator=generator).to(place) for name, shape in shapes.items()}
        compressor = sparseloco.Compressor(shapes, k, device=place)
        payload = sparseloco.Payload(compressor.compress(params), compressor.layout)
        for name in shapes:
            payload.sparse(name)
        sparseloco.apply(params, [payload, payload])


def _first_segments(layout: sparseloco.Layout) -> list[tuple[int, ...]]:
    """Their shapes. No later segment of a tensor is larger."""
    firsts = [segment for segment in layout.segments if segment.start == 0]
    return [(s.size // s.cols, s.cols) if len(layout.shapes[s.name]) > 1 else (s.size,) for s in firsts]
