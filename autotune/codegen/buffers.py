"""Planning the memory of the tensors that only a sequence of launches sees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.ir.sizes import Size, at_most


class Lifetime(NamedTuple):
    bytes: Size
    first: int  # the launch that writes it
    last: int  # the last one that reads it


@dataclass
class Buffer:
    tensors: dict[str, Lifetime]  # that take turns in it
    result: str | None = None  # the one among them that outlives the launches, and whose memory it is

    @property
    def sizes(self) -> list[Size]:
        """It needs the largest of these."""
        sizes = dict.fromkeys(each.bytes for each in self.tensors.values())
        return [size for size in sizes if not any(size != other and at_most(size, other) for other in sizes)]

    def is_free(self, first: int, last: int) -> bool:
        return all(last < each.first or each.last < first for each in self.tensors.values())


def planned(
    temporaries: Mapping[str, Lifetime], results: Mapping[str, Lifetime], largest: Callable[[Size], int]
) -> Sequence[Buffer]:
    """Largest first, each goes into the first buffer that is free for its lifetime. A result's is until it is made."""
    buffers = [Buffer({name: lifetime}, name) for name, lifetime in results.items()]
    for name, new in sorted(temporaries.items(), key=lambda item: -largest(item[1].bytes)):
        for buffer in buffers:
            fits = buffer.result is None or at_most(new.bytes, buffer.tensors[buffer.result].bytes)
            if fits and buffer.is_free(new.first, new.last):
                buffer.tensors[name] = new
                break
        else:
            buffers.append(Buffer({name: new}))
    return buffers
