"""Runs a traced program's graph. One thread submits each step to its state once the values that it reads exist."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from radixlm.lang import ir, tracer
from radixlm.lang.backend.resolve import find_backend
from radixlm.lang.executor import StreamExecutor, VariableSlot
from radixlm.lang.interpreter import ProgramState


def describe(nodes: Sequence[tracer.TraceNode]) -> str:
    """A line for each step, with the numbers of those that it depends on."""
    lines = []
    for node in nodes:
        numbers = sorted({each.number for each in (*node.after, *(variable.node for variable in node.reads))})
        needs = f"  <- {', '.join(f'%{number}' for number in numbers)}" if numbers else ""
        step = "ProgramStart()" if isinstance(node.step, tracer.ProgramStart) else repr(node.step)
        lines.append(f"%{node.number} = {step}{needs}")
    return "\n".join(lines)


class Replay:
    def __init__(self, traced: tracer.TracedState, arguments: Mapping[str, Any], state: ProgramState) -> None:
        self._traced = traced
        self._arguments = arguments
        self._run = state.executor.run
        first, *self._waiting = traced.flatten_nodes()
        self._states = {first: state}  # of each node that has been handed over
        self._forks: dict[tracer.TraceNode, list[ProgramState]] = {}
        self._slots: dict[tuple[tracer.TraceNode, str], VariableSlot | None] = {}

    def run(self) -> Any:
        """Run the graph, and return what the program's body would have returned."""
        while self._waiting:
            self._run.changed.wait(lambda: any(map(self._is_ready, self._waiting)))
            nodes, self._waiting = self._waiting, []
            for node in nodes:
                if self._is_ready(node):
                    self._hand_over(node)
                else:
                    self._waiting.append(node)
        return self._fill(self._traced.ret_value)

    def _is_ready(self, node: tracer.TraceNode) -> bool:
        """Whether the node can be submitted without blocking."""
        if not all(each in self._states for each in node.after):
            return False
        if isinstance(node.step, tracer.Fork | tracer.JoinForks):
            return all(self._states[each].executor.is_idle for each in node.after)
        return all(each.node in self._states and self._is_settled(each) for each in node.reads)

    def _is_settled(self, variable: tracer.Variable) -> bool:
        slot = self._slots[variable.node, variable.name]
        return slot is None or slot.is_done or self._states[variable.node].executor.is_idle

    def _hand_over(self, node: tracer.TraceNode) -> None:
        step = node.step
        if isinstance(step, tracer.ProgramStart):
            backend = find_backend(step.backend or self._run.backend)
            defaults = self._run.defaults.override(self._fill(step.settings))
            run = replace(self._run, backend=backend, defaults=defaults, num_api_spec_tokens=step.num_api_spec_tokens)
            self._states[node] = ProgramState(StreamExecutor(run))
            return
        if isinstance(step, tracer.ForkItem):
            self._states[node] = self._forks[node.after[0]][step.index]
            return
        state, *children = (self._states[each] for each in node.after)
        self._states[node] = state
        if isinstance(step, tracer.Fork):
            self._forks[node] = state.branch(step.size)
        elif isinstance(step, tracer.JoinForks):
            state.merge(children, step.mode)
        elif isinstance(step, tracer.Assign):
            state[step.name] = self._fill(step.value)
        else:
            state += self._fill(step)
            self._slots |= {(node, name): state.executor.slots.get(name) for name in tracer.names_set_by(step)}

    def _fill(self, value: Any) -> Any:
        """`value`, with every placeholder in it replaced by its real value."""
        if isinstance(value, tracer.Argument):
            return self._arguments[value.name]
        if isinstance(value, tracer.Variable):
            state, slot = self._states[value.node], self._slots[value.node, value.name]
            self._run.changed.wait(lambda: self._is_settled(value))
            return slot.value if slot and slot.is_done else state[value.name]  # which raises the reason
        if isinstance(value, ir.ExprList):
            steps = tuple(step for link in value.links for step in ir.steps_of(self._fill(link)))
            texts = [step.text for step in steps if isinstance(step, ir.Text)]
            return "".join(texts) if len(texts) == len(steps) else ir.ExprList(steps)
        if isinstance(value, ir.Gen | ir.Select | ir.MediaExpr):
            return replace(value, **{each.name: self._fill(getattr(value, each.name)) for each in fields(value)})
        if type(value) is dict:
            return {key: self._fill(each) for key, each in value.items()}
        return type(value)(map(self._fill, value)) if type(value) in (list, tuple) else value
