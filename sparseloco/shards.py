"""Which rank holds and owns each part of a model, and the outer step and the hash on those parts.

A rank *holds* the rows that torch.chunk gives it. It *owns* the segments whose first value it holds.
What it holds may begin with a *head*, which an earlier rank owns. What it owns may end with others' heads.
"""

import hashlib
import math
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import BytesIO

import torch
from torch import Tensor

from sparseloco import aggregate, backends, collectives, hashing, threads
from sparseloco.collectives import Device, Group
from sparseloco.errors import NonFiniteError
from sparseloco.layout import Layout, Segment, Shapes
from sparseloco.payload import Bytes, Payload

Range = range  # inside the class, `range` is a method
ROUNDS = 32  # a round moves at most about this part of a shard, or one segment of one tensor
LENGTH = struct.Struct("<I")
# What a rank tells the others about its tensors.
VALID = b"s"
MISUSED = b"m"
NOT_FINITE = b"n"


class Shards:
    """`shapes` are those of the whole tensors. Every rank holds all of a `replicated` one, and of a scalar.

    `device` is where the group's collectives take their tensors. In the methods, `local` is this rank's
    plain tensors, in their own shapes or flat.
    """

    def __init__(
        self, shapes: Shapes, group: Group = None, *, device: Device = "cpu", replicated: Iterable[str] = ()
    ) -> None:
        self.layout = Layout(shapes)
        self.group = group
        self.device = torch.device(device)
        self.rank, self.size = collectives.place(group)
        self.replicated = {*replicated, *(name for name, shape in self.layout.shapes.items() if not shape)}
        if unknown := sorted(self.replicated - self.layout.shapes.keys()):
            raise ValueError(f"replicated names {unknown[0]!r}, which is not among the shapes")
        self._starts = [segment.start for segment in self.layout.segments]

    def range(self, name: str, rank: int | None = None) -> Range:
        """The part of the flattened tensor that a rank holds."""
        shape = self.layout.shapes[name]
        rank = self.rank if rank is None else rank
        if rank not in range(self.size):
            raise ValueError(f"rank is {rank}; choose 0 to {self.size - 1}")
        size = math.prod(shape)
        if name in self.replicated:
            return range(size)
        chunk = -(-shape[0] // self.size) * math.prod(shape[1:])
        return range(min(rank * chunk, size), min((rank + 1) * chunk, size))

    def owned(self, name: str, rank: int | None = None) -> Range:
        """The part of the flattened tensor that a rank compresses, and keeps the error feedback of."""
        numbers = self._owned_numbers(name, rank)
        segments = self.layout.segments
        if not numbers:
            return range(0)
        return range(segments[numbers[0]].start, segments[numbers[-1]].start + segments[numbers[-1]].size)

    def apply(
        self,
        local: Mapping[str, Tensor],
        payloads: Iterable[Bytes | Payload],
        lr: float = 1.0,
        *,
        clip: bool = False,
        mean: aggregate.Mean = "all",
    ) -> None:
        """This rank's part of `sparseloco.apply`, with no communication."""
        if self._is_whole(local):
            aggregate.apply(local, payloads, lr, clip=clip, mean=mean)
            return
        if isinstance(payloads, Bytes):
            raise TypeError("payloads is a list of payloads; for one, pass [payload]")
        for _ in self._required(local):
            pass
        aggregate.apply(local, [], lr, mean=mean)  # with no payloads, it only checks its arguments
        updates = aggregate.checked(list(payloads), self.layout, "auto")
        if not updates:
            return
        frames = [update.frame for update in updates]
        tables = aggregate.tables(updates, self.layout, clip)
        scales = aggregate.scales_by_senders(len(updates), lr, mean)

        def step(name: str, flat: Tensor) -> None:
            backend = backends.choose("auto", flat.device)
            held = self.range(name)

            def step_segment(number: int) -> None:
                segment = self.layout.segments[number]
                in_shard, in_segment = _overlap(held, segment)
                ours = whole = flat[in_shard]
                if len(ours) < segment.size:  # a value's step does not depend on its neighbours
                    whole = flat.new_zeros(segment.size)
                    whole[in_segment] = ours
                backend.aggregate(whole, segment, number, frames, tables[number], scales)
                if whole is not ours:
                    ours.copy_(whole[in_segment])

            threads.spread(step_segment, self._held_numbers(name), len(flat) if flat.is_cpu else 0)

        for name, param in local.items():
            master = param.detach().float().contiguous()
            step(name, master.view(-1))
            if master.data_ptr() == param.data_ptr():
                torch.autograd.graph.increment_version(param)  # autograd cannot see a kernel's writes
            else:
                param.detach().copy_(master)

    def model_hash(self, local: Mapping[str, Tensor]) -> str:
        """Collective: `sparseloco.model_hash` of the whole model. A replicated tensor is read on rank 0."""
        if self._is_whole(local):
            return hashing.model_hash(local)

        def digest(number: int, values: Tensor) -> bytes:
            return hashlib.sha256(values.float().numpy().astype("<f4", copy=False).data).digest()

        digests = self.each_segment(digest, local, backends.CPU, purpose="model_hash")
        return hashlib.sha256(self.layout.digest + b"".join(digests)).hexdigest()

    def sparse(self, payload: Bytes | Payload, name: str) -> tuple[Tensor, Tensor]:
        """This rank's part of `Payload.sparse`, with indices into its flattened shard."""
        (update,) = aggregate.checked([payload], self.layout, "auto")
        index, value = update.sparse_segments(self._held_numbers(name))
        if self.size == 1:
            return index, value
        held = self.range(name)
        ours = (index >= held.start) & (index < held.stop)
        return index[ours] - held.start, value[ours]

    def require_owned(self, flat: Mapping[str, Tensor]) -> None:
        """Raise ValueError unless each tensor is flat, and as long as the part that this rank owns."""
        self.layout.require_names(flat)
        for name, tensor in flat.items():
            size = len(self.owned(name))
            if not isinstance(tensor, Tensor) or tensor.shape != (size,):
                raise ValueError(
                    f"tensor {name!r} is not the {size} values that rank {self.rank} of {self.size} owns; "
                    "load what the same rank saved, at the same number of ranks"
                )

    def each_segment(
        self,
        work: Callable[[int, Tensor], bytes],
        local: Mapping[str, Tensor],
        device: torch.device,
        *,
        purpose: str,
        check: Callable[[str, Tensor], None] = lambda name, tensor: None,
    ) -> list[bytes]:
        """Collective: each segment's owner runs `work` on its number and values, and all get every result.

        If `check` raises ValueError on any rank, or their `purpose`s differ, all raise before any work.
        `local` is read more than once, a tensor at a time, so it may compute its tensors on demand.
        """
        self._require_all_valid(local, purpose, check)

        def work_on(name: str, numbers: Range, tails: list[Tensor]) -> list[bytes]:
            first = self.owned(name).start
            flat = flatten(local[name])[first - self.range(name).start :].to(device)

            def work_on_segment(number: int) -> bytes:
                segment = self.layout.segments[number]
                values = flat[segment.start - first :][: segment.size]
                if len(values) < segment.size:
                    values = torch.cat([values.float(), *(tail.to(device) for tail in tails)])
                return work(number, values)

            # A new thread would not be on the caller's CUDA stream.
            return threads.spread(work_on_segment, numbers, len(flat) if flat.is_cpu else 0)

        ours = []
        for names in self._rounds():
            for name, tails in self._trade_heads(local, names).items():
                if numbers := self._owned_numbers(name):
                    ours += work_on(name, numbers, tails)
        return self._gather_results(ours)

    def _is_whole(self, local: Mapping[str, Tensor]) -> bool:
        """Whether the functions for a whole model apply. They are faster, since they work across tensors."""
        return self.size == 1 and all(
            tensor.shape == self.layout.shapes[name] for name, tensor in self._required(local)
        )

    def _rounds(self) -> Iterator[list[str]]:
        """Where tensors are small, heads make up much of a shard; so they cross a few tensors at a time."""
        most = int(self.layout.sizes.sum()) // (ROUNDS * self.size)
        names: list[str] = []
        size = 0
        for name, span in self.layout.spans.items():
            names.append(name)
            size += self.layout.segments[span[0]].size if span else 0
            if size >= most:
                yield names
                names = []
                size = 0
        yield names

    def _require_all_valid(
        self, local: Mapping[str, Tensor], purpose: str, check: Callable[[str, Tensor], None]
    ) -> None:
        status = VALID
        try:
            for name, tensor in self._required(local):
                check(name, tensor)
        except ValueError as error:
            status = (NOT_FINITE if isinstance(error, NonFiniteError) else MISUSED) + str(error).encode()

        call = hashlib.sha256(self.layout.digest + repr((sorted(self.replicated), purpose)).encode()).digest()
        reports = collectives.all_gather_bytes(call + status, self.group, self.device)
        if not all(report.startswith(call) for report in reports):
            raise ValueError(f"the ranks differ in their shapes, settings or calls; this one is in {purpose}")
        for kind, fault in ((MISUSED, ValueError), (NOT_FINITE, NonFiniteError)):
            for rank, report in enumerate(reports):
                if report.startswith(call + kind):
                    raise fault(f"on rank {rank}, {report.removeprefix(call + kind).decode()}")

    def _trade_heads(self, local: Mapping[str, Tensor], names: list[str]) -> dict[str, list[Tensor]]:
        """Send our heads to their owners. Returns the rest of our last segment of each tensor, in order."""
        outgoing: list[list[Tensor]] = [[] for _ in range(self.size)]
        for name in names:
            owner, length = self._head(name, self.rank)
            if length:
                outgoing[owner].append(
                    flatten(local[name])[:length].to(self.device, torch.float32, copy=True)
                )
        expected: list[dict[str, int]] = [{} for _ in range(self.size)]
        for name in names:
            for rank in range(self.rank + 1, self.size):
                owner, length = self._head(name, rank)
                if owner != self.rank or not length:
                    break
                expected[rank][name] = length
        sizes = [list(lengths.values()) for lengths in expected]
        tails: dict[str, list[Tensor]] = {name: [] for name in names}
        received = collectives.all_to_all(outgoing, sizes, self.group, self.device)
        for senders, tensors in zip(expected, received, strict=True):
            for name, tensor in zip(senders, tensors, strict=True):
                tails[name].append(tensor)
        return tails

    def _gather_results(self, ours: list[bytes]) -> list[bytes]:
        data = b"".join(LENGTH.pack(len(result)) + result for result in ours)
        streams = [BytesIO(theirs) for theirs in collectives.all_gather_bytes(data, self.group, self.device)]
        owners = (streams[self._owner(segment)] for segment in self.layout.segments)
        return [stream.read(*LENGTH.unpack(stream.read(LENGTH.size))) for stream in owners]

    def _required(self, local: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors in the layout's order, or ValueError at one that is not this rank's shard."""
        self.layout.require_names(local)
        for name, shape in self.layout.shapes.items():
            tensor = local[name]
            size = len(self.range(name))
            if (
                not isinstance(tensor, Tensor)
                or tensor.layout != torch.strided
                or hasattr(tensor, "to_local")
            ):
                raise ValueError(
                    f"tensor {name!r} is not a plain, dense tensor; of a DTensor, pass to_local()"
                )
            if tensor.numel() != size or (tensor.dim() != 1 and size and tensor.shape[1:] != shape[1:]):
                raise ValueError(
                    f"tensor {name!r} has shape {tuple(tensor.shape)}, but rank {self.rank} of {self.size} "
                    f"holds {size} values of {shape}"
                )
            if not tensor.is_floating_point():
                raise ValueError(f"tensor {name!r} is {tensor.dtype}, not floating point")
            yield name, tensor

    def _owner(self, segment: Segment) -> int:
        return segment.start // len(self.range(segment.name, 0))

    def _owned_numbers(self, name: str, rank: int | None = None) -> Range:
        held = self.range(name, rank)
        span = self.layout.spans[name]
        if name in self.replicated and (self.rank if rank is None else rank) > 0:
            return range(0)
        return range(
            *(bisect_left(self._starts, at, span.start, span.stop) for at in (held.start, held.stop))
        )

    def _held_numbers(self, name: str, rank: int | None = None) -> Range:
        held = self.range(name, rank)
        span = self.layout.spans[name]
        first, stop = (
            bisect_left(self._starts, at, span.start, span.stop) for at in (held.start + 1, held.stop)
        )
        return range(first - 1, stop) if held else range(0)

    def _head(self, name: str, rank: int) -> tuple[int, int]:
        """Who owns the start of what `rank` holds, and how many values that rank lacks from it."""
        numbers = self._held_numbers(name, rank)
        if not numbers or name in self.replicated:
            return rank, 0
        segment = self.layout.segments[numbers[0]]
        held = self.range(name, rank)
        owner = self._owner(segment)
        return owner, 0 if owner == rank else min(held.stop, segment.start + segment.size) - held.start


def _overlap(held: Range, segment: Segment) -> tuple[slice, slice]:
    """Where the values that a shard and a segment have in common lie in each."""
    start, stop = max(held.start, segment.start), min(held.stop, segment.start + segment.size)
    return slice(start - held.start, stop - held.start), slice(start - segment.start, stop - segment.start)


def flatten(tensor: Tensor) -> Tensor:
    """Flat, in one of the two types that the backends read."""
    dtype = torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32
    return tensor.detach().to(dtype).contiguous().view(-1)
