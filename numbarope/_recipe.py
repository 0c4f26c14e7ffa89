"""A planned call, ready to be carried out for any arguments that its trace accepts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numbarope._arrays import kind_of
from numbarope._arrays.kind import Allocate, View, strides_in_use
from numbarope._backends import backend_for
from numbarope._calls import CALLS
from numbarope._plan import Backend, HeadPlan, HostCall, Operand
from numbarope._planning.arguments import Arguments
from numbarope._replay import Block, Program, Registers, replayer


class Result(NamedTuple):
    """An array to allocate."""

    position: int
    operand: Operand
    allocate: Allocate
    shape_in: Any
    """What reads its shape from the registers."""


class Handed(NamedTuple):
    """What one call gives its launch, and the results that were allocated for it."""

    parameters: bytes
    counts: Sequence[int]
    stream: int
    fresh: Sequence[Any]


class Recipe:
    """Registers start with each argument's handle, value, sizes and strides, in that order."""

    def __init__(
        self, options: tuple[Any, ...], arguments: Sequence[Any], stand_in: Backend | None
    ) -> None:
        call = CALLS[options[0]]
        args = Arguments(call.names, arguments, stand_in)
        self.options, self.call, self.stand_in = options, call, stand_in
        self.kind, self.device = args.kind, args.device
        self.backend = args.stand_in or backend_for(args.device)
        plan = call.planner(args, self.backend, *options)
        args.check_outputs()
        self.launch = launch = self.backend.prepare(plan) if plan else None
        self.reusable = args.reusable
        self.note: object = None
        """The compiled entry's form of it, once that has passed a rehearsal."""
        self.rehearsals = 0

        position = call.names.index
        computes_angles = isinstance(plan, HeadPlan) and plan.rotation and plan.rotation.turns
        self.frequencies = position("frequencies") if computes_angles else None
        """Where the frequencies are among the arguments, if the kernel reads them."""
        self.kinds = [
            (position(name), kind_of(name, argument))
            for name, argument in zip(call.names, arguments, strict=True)
            if not isinstance(argument, float | int | str | None)
        ]
        """Of the arrays among the arguments."""
        self.written = [
            (position(name), kind_of(name, args.given(name))) for name, *_ in args.written
        ]

        outputs: list[Any] = [size for each in args.fresh for size in each.shape]
        if launch:
            outputs += [*(value for _, value in launch.fields), *launch.counts]
            outputs += [launch.direct.applies] if isinstance(launch.direct, HostCall) else []
        given = args.inputs.values()
        self.program = program = Program(
            args.trace,
            inputs=[n for each in given for n in (*each[:2], *each.shape, *each.strides)],
            late=[n for each in given for n in each[:2]],
            outputs=outputs,
        )
        self.handles = [program.register_of(each.handle) for each in given]
        """The first register of each argument."""
        self.fresh = [
            Result(
                position(each.name),
                each,
                args.kind.allocator(each.dtype, args.device),
                program.reader(each.shape),
            )
            for each in args.fresh
        ]
        self.block = Block(launch.fields if launch else (), program)
        self.counts_in = program.reader(launch.counts if launch else ())
        self._replay_early, self._replay_late = replayer(program.early), replayer(program.late)

    def sized(self, views: Sequence[View | None]) -> Registers:
        """The registers, with all that follows from shapes and strides. It may raise Mismatch."""
        registers = self.program.initial.copy()
        for handle, view in zip(self.handles, views, strict=True):
            if view:
                geometry = (*view.shape, *strides_in_use(view))
                registers[handle + 2 : handle + 2 + len(geometry)] = geometry
        self._replay_early(registers)
        return registers

    def placed(
        self, sized: Registers, arguments: Sequence[Any], values: Sequence[Any]
    ) -> Registers:
        """A copy with all that follows from addresses and numbers too. It may raise Mismatch."""
        registers = sized.copy()
        for handle, argument, value in zip(self.handles, arguments, values, strict=True):
            registers[handle], registers[handle + 1] = argument, value
        self._replay_late(registers)
        return registers
