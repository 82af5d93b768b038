"""The first half of a proof: the file, as it is written, computes what the source does."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir.node import Depends, Node
from ..support.memory import ignoring
from . import proof_constants
from .onnx_graph import is_constant
from .proof_file import File, Seen, as_written, is_tiled, parameters_of, tensor_of
from .proof_source import Source
from .proof_stretches import Finding, Stretches


class NotProved(ExtractionError):
    """The file cannot be mapped to the source."""


class Written:
    """`faults` has a note for each place that differs, by name, with that place's kind."""

    def __init__(self, source: Source, file: File) -> None:
        self.source, self.file, self.stretches = source, file, Stretches(source, file)
        self.layers = file.locate(source.program.matches)
        for name, layer in self.layers.items():
            entering, quantizer = source.program.matches[name].input, file.token_quantizer(layer)
            if quantizer and entering.kind == "token_quantize":
                self.stretches.per_token[entering] = quantizer
        self.faults: dict[str, tuple[str, str]] = {}
        self.findings: list[Finding] = []
        self.outputs: list[Tensor] = []
        """For the example."""

    def check(self) -> None:
        source, file = self.source, self.file
        if (len(file.graph.inputs), len(file.outputs)) != (len(source.inputs), len(source.outputs)):
            raise NotProved(
                f"the file has {len(file.graph.inputs)} inputs and {len(file.outputs)} outputs, "
                f"and the source {len(source.inputs)} and {len(source.outputs)}"
            )
        tables = proof_constants.whole_tables(file)
        wanted = list(dict.fromkeys([*self._wanted(), *tables]))
        stored = {x: tensor_of(x) for x in wanted if is_constant(x)}
        run = file.probed([x for x in wanted if x not in stored], as_written)
        seen = run(source.inputs) | stored
        self.outputs = [seen[value] for value in file.outputs]
        places = self._check_layers(seen)
        for node, fault in proof_constants.check_tables(
            source.program.tape.nodes, [seen[x] for x in tables]
        ):
            self.faults[source.program.tape.calls[node.call].path or node.name] = "embedding", fault
        # Noise goes first: it tells quantizers apart where an example of zeros would not.
        with ignoring(ExtractionError, RuntimeError, IndexError):  # The model may refuse it.
            if noise := source.noise():
                self.findings = self.stretches.check(noise, run(noise), places)
        self.findings += self.stretches.check(source.inputs, seen, places)
        self._check_quantizers()

    def entries(self) -> dict[Node, ir.Value]:
        """Each layer's input, where no quantizer gives it."""
        found: dict[Node, Any] = {}
        for name, layer in self.layers.items():
            match, value = self.source.program.matches[name], layer.inputs[0]
            is_transposed = layer.attributes.get_int("transA", 0) == 1
            is_padded = match.node.args[0].kind == "pad"  # An exporter may join that to the layer.
            if not (is_padded or is_transposed or match.input.op is None):
                found[match.input] = value
        quantized = self.source.sites.keys() | self.stretches.per_token.keys()
        return {node: value for node, value in found.items() if node not in quantized}

    def _wanted(self) -> Iterator[Any]:
        yield from self.entries().values()
        yield from (x.outputs[-1] for x in (*self.file.quantizers, *self.file.selections))
        for layer in self.layers.values():
            yield layer.inputs[1]
            for value, added in proof_constants.biases_of(layer, self.file).items():
                yield from (value, *added)

    def _check_layers(self, seen: Seen) -> dict[Node, ir.Value]:
        places, needed = self.entries(), {x.index for x in self.source.replay.interpreter.nodes}
        for name, match in self.source.program.matches.items():
            if name in self.layers:
                stage = proof_constants.check_layer(match, self.layers[name], self.file, seen)
                if not is_tiled(self.layers[name], match):  # Its quantizer shows what that gives.
                    places[stage.node] = stage.value
                if stage.fault:
                    self.faults[name] = "layer", f"the file holds other weights: {stage.fault}"
                step = proof_constants.bias_step(list(filter(None, self.layers[name].inputs[2:])))
                self.stretches.bias_steps[name] = float(step.max())
            elif match.node.index in needed and match.node.depends is Depends.DATA:
                self.faults[name] = "unmapped", "not proved: the file has no such layer"
        return places

    def _check_quantizers(self) -> None:
        found = self.stretches.quantizers
        for node, quantizer in found.items():
            match, site = self.source.sites[node]
            if quantizer is None and node.depends is not Depends.DATA:
                continue  # The file may hold what it gives, as for learned queries.
            if quantizer is None:
                self.faults[match.name] = "unmapped", "not proved: the file has no such quantizer"
            elif fault := proof_constants.check_quantizer(match.quantizer.grid, site, quantizer):  # type: ignore[arg-type]
                is_shared = sum(x is quantizer for x in found.values()) > 1
                if not (is_shared and "clipping" in fault):
                    self.faults[match.name] = "quantizer", f"the file has another grid: {fault}"
        scales = [parameters_of(x)[0] for x in found.values() if x is not None]
        mapped = {*found.values(), *self.stretches.per_token.values()}
        for extra in (x for x in self.file.quantizers if x not in mapped):
            is_known = any(torch.equal(parameters_of(extra)[0], scale) for scale in scales)
            if not is_known:
                self.faults[str(extra.name)] = (
                    "unmapped",
                    "not proved: the source has no such quantizer",
                )
