"""Opens the accelerated modules that were pickled in format versions 0 to 2."""

from typing import Any

from torch import Tensor, nn

from ..extract.block import Block
from ..released import Versioned
from ..support.inputs import Signature, Spec
from ..support.trees import map_tensors, tensors_in
from .dispatch import Dispatcher
from .engines import Recipe


class Standalone(Versioned, nn.Module):
    """A whole model's region, which is called as the model was."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = Signature(self.names, self.keys, self.flags).tensors(args, kwargs)
        outputs = iter(tensors_in(self.region(*inputs)))
        return map_tensors(self.result, lambda _: next(outputs))


class _Holder(Versioned, nn.Module):
    """It keeps its `block` and its `state_dict`. The block gets an engine, as any other would."""

    way = ""
    block: Block

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "example_shape" in state:
            block, padded_shape = self.block.eval(), vars(self).pop("example_shape")
            shape = (block.pad is not None and block.layer.input_shape) or padded_shape
            example = Spec(shape, block.weight.dtype).sample(block.weight.device)
            Dispatcher(block, [Recipe(self.way), Recipe("folded")], example)


class ChannelsLast(_Holder):
    way = "channels_last"


class Pointwise(_Holder):
    way = "matmul"


class Prepacked(_Holder):
    way = "prepacked"


class Int8(_Holder):
    way = "int8"


class CudaGraph(_Holder):
    way = "cuda_graph"
