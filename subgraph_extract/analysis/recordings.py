"""The audited tapes of one model. It is only recorded again for a batch that none holds for."""

from torch import nn

from ..extract.extraction import program_of, program_without_branches
from ..frontends import call
from ..ir.interpreter import Cursor, Interpreter, evaluate, run_node
from ..ir.node import Depends, ancestors
from ..ir.program import Program
from ..support.data import inputs_for
from ..support.inputs import Inputs, form_of
from ..support.memory import ignoring
from ..support.trees import map_tensors


class Recordings:
    def __init__(self, model: nn.Module, without_branches: bool) -> None:
        self.model, self._without_branches = model, without_branches
        self.examples: dict[Program, Inputs] = {}
        """What each was recorded on."""
        self._verdicts: dict[tuple[Program, str], bool] = {}
        """Whether a tape holds for inputs of some sizes, where their values have no say."""

    def __call__(self, inputs: Inputs) -> Program:
        if known := next((x for x in self.examples if self.holds(x, inputs)), None):
            return known
        if self._without_branches:
            program = program_without_branches(self.model, inputs)
        else:
            program = program_of(self.model, inputs, audited=True)
        self.examples[program] = map_tensors(inputs, lambda x: x.detach().clone())
        return program

    def holds(self, program: Program, inputs: Inputs) -> bool:
        tape, example, form = program.tape, self.examples[program], form_of(inputs)
        is_same_form = form == form_of(example)
        if not is_same_form and not (tape.follows_sizes and _kind(inputs) == _kind(example)):
            return False
        if any(guard.depends is Depends.DATA for guard in tape.guards):
            return self._passes_guards(program, inputs)
        if not is_same_form and (program, form) not in self._verdicts:
            if holds := self._passes_guards(program, inputs):
                call(self.model, inputs, tape)  # It may still refuse these sizes.
            self._verdicts[program, form] = holds
        return self._verdicts.get((program, form), True)

    def _passes_guards(self, program: Program, inputs: Inputs) -> bool:
        tape = program.tape
        nodes = ancestors(tape.guards, lambda node: not node.depends)
        interpreter = Interpreter([node for node in nodes if node.kind != "input"], [])
        given = zip(tape.inputs, inputs_for(self.model, inputs), strict=True)
        cursor = Cursor({node.index: interpreter.private(node, x) for node, x in given})
        with ignoring(Exception):  # A guard fails, or a call before it.
            interpreter.run(
                cursor,
                lambda x, values: (
                    run_node(x, values) if x.depends else interpreter.private(x, evaluate(x))
                ),
            )
            return True
        return False


def _kind(inputs: Inputs) -> str:
    """All about a batch but its sizes and values."""
    return form_of(map_tensors(inputs, lambda x: (x.dim(), x.dtype)))
