"""A file takes any batch, and a runtime may be right only on small ones."""

import math

from torch import Tensor

from ..analysis.spread import distance
from ..errors import ExtractionError
from ..ir.node import Depends
from ..ir.quantizer_call import size_of
from ..support.memory import ignoring
from ..support.trees import map_tensors
from .proof_file import File
from .proof_source import Source
from .session import Session

_SAMPLES, _VALUES = 40, 2**24
"""The larger batch has so many samples, or fewer if one tensor would have more values than that."""
_FAR = 0.1


def doubtful_batch(
    source: Source, file: File, session: Session, outputs: list[Tensor]
) -> Source | None:
    """The source on copies of its example, if the runtime's `outputs` are not the same for each.

    That is no fault yet: a model may mix its samples, and ties may go another way.
    """
    if (copies := _copies(source, file)) < 2:
        return None

    def repeated(x: Tensor) -> Tensor:
        return x.repeat(copies, *[1] * (x.ndim - 1)) if x.ndim else x

    with ignoring(ExtractionError):  # The file or the model may refuse that size.
        pairs = zip(session.run(list(map(repeated, source.inputs))), outputs, strict=True)
        if not all(_is_near(y, repeated(one)) for y, one in pairs):
            return Source(source.model, map_tensors(source.example, repeated))
    return None


def _is_near(y: Tensor, expected: Tensor) -> bool:
    return y.shape == expected.shape and distance([y], [expected]) <= _FAR


def _copies(source: Source, file: File) -> int:
    sizes = {len(x) for x in source.inputs if x.ndim}
    is_fixed = any(x.shape and isinstance(x.shape[0], int) for x in file.graph.inputs)
    if is_fixed or len(sizes) != 1 or not (size := sizes.pop()):
        return 1
    activations = (x for x in source.program.tape.nodes if x.depends is Depends.DATA)
    fitting = _VALUES * size // max([1, *map(size_of, activations)])
    return math.ceil(max(min(_SAMPLES, fitting), 2) / size)
