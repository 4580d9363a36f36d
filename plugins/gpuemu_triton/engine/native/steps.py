"""Instructions, the loop that runs them, and those that steer it.

Code is an array of words. An instruction is a routine's address and then its operands; the routine
takes (instruction, frame, machine) and returns the next instruction, or 0 to hand over to Python.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from gpuemu_device.llvm.builder import Function, Val
from gpuemu_device.llvm.jit import Routine, routine
from gpuemu_device.sanitizer.layout import LANES, Frame, Machine, Segment, Status
from gpuemu_device.sanitizer.races import segment

SPINS_BEFORE_WAITING = 32


class Step:
    """The instruction being written: reads its operands in order."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self.instruction, self.frame, self.machine = fn.arguments[:3]
        self._words = 1

    def word(self) -> Val:
        self._words += 1
        return self.instruction[self._words - 1]

    def register(self) -> Val:
        return self.frame + self.word()

    def label(self) -> Val:
        return self.instruction + self.word()

    def following(self) -> Val:
        return self.instruction + 8 * self._words

    def stop(self, status: Status) -> None:
        self.machine[Machine.STATUS] = status
        self.fn.give(0)

    def within(self, index: Val, count: Val) -> Val:
        """Which lanes of the vector at `index` are below `count`."""
        return self.fn.vector("i32", range(LANES)) < (count - index).to("i32")


def _write_instruction(fn: Function, write: Callable[..., None], *parameters: Hashable) -> None:
    step = Step(fn)
    write(step, *parameters)
    fn.give(step.following())


def instruction(write: Callable[..., None]) -> Callable[..., Routine]:
    """Makes `write(step, *parameters)` a function from the parameters to that instruction's routine."""
    return lambda *parameters: Routine(_write_instruction, 3, (write, *parameters))


@routine(3)
def run(fn: Function) -> None:
    first, frame, machine = fn.arguments
    current = fn.variable(first)
    with fn.repeat(lambda: current.get().ne(0)):
        here = current.get()
        machine[Machine.PC] = here
        current.set(fn.call(here[0], here, frame, machine))
    fn.give(machine[Machine.STATUS])


def open_segment(step: Step, parent: Val | int) -> None:
    """Start a new stretch of the program, for the race detector, while there is room for one."""
    machine = step.machine
    number = machine[Machine.SEGMENT_COUNT] + 1
    with step.fn.when(number < machine[Machine.SEGMENT_LIMIT]):
        machine[Machine.SEGMENT_COUNT] = step.frame[Frame.SEGMENT] = number
        lag = number - 1 - step.frame[Frame.PROGRAM]
        with step.fn.when((lag | parent).ne(0)):  # zeros are left to pages that cost nothing
            segment(machine, number)[Segment.LAG] = lag
            segment(machine, number)[Segment.PARENT] = parent


@instruction
def begin(step: Step) -> None:
    """Take the grid's next program."""
    machine, frame = step.machine, step.frame
    program = machine[Machine.NEXT]
    with step.fn.when(program >= machine[Machine.PROGRAMS]):
        step.stop(Status.DONE)
    machine[Machine.NEXT] = program + 1
    width, height = machine[Machine.GRID_X], machine[Machine.GRID_Y]
    frame[Frame.PROGRAM] = program
    place = step.fn.variable(program)
    with step.fn.when(machine[Machine.ORDER].ne(0)):
        place.set((machine[Machine.ORDER] + program * 8)[0])
    frame[Frame.X] = place.get() % width
    frame[Frame.Y] = place.get() // width % height
    frame[Frame.Z] = place.get() // width // height
    frame[Frame.ACQUIRED] = frame[Frame.SPINS] = 0
    open_segment(step, parent=0)


@instruction
def jump(step: Step) -> None:
    step.fn.give(step.label())


@instruction
def jump_unless(step: Step) -> None:
    target, condition = step.label(), step.register()
    step.fn.give(condition.load("i1").select(step.following(), target))


@instruction
def spend(step: Step) -> None:
    """Charge for work done, so that Python gets to look at the clock and at Ctrl-C."""
    fuel = step.machine[Machine.FUEL] - step.word()
    step.machine[Machine.FUEL] = fuel
    with step.fn.when(fuel < 0):
        step.stop(Status.OUT_OF_FUEL)


@instruction
def spin(step: Step) -> None:
    """In a loop that may be waiting for another program: now and then, let the others run."""
    spins = (step.frame[Frame.SPINS] + 1) % SPINS_BEFORE_WAITING
    step.frame[Frame.SPINS] = spins
    with step.fn.when(spins.eq(0)):
        step.stop(Status.WAITING)


@instruction
def give_way(step: Step) -> None:
    """Once a launch, let others overtake. One at a time, the first program would win every lock and ticket."""
    with step.fn.when(step.machine[Machine.GAVE_WAY].eq(0)):
        step.machine[Machine.GAVE_WAY] = 1
        step.stop(Status.GIVING_WAY)


@instruction
def call(step: Step) -> None:
    step.stop(Status.CALL)


@instruction
def call_if_any(step: Step) -> None:
    """Call the handler if any of `count` bytes is not zero."""
    count, flags = step.word(), step.register()
    with step.fn.loop(count, LANES) as index:
        found = (flags + index).load("i1", LANES) & step.within(index, count)
        with step.fn.when(found.any()):
            step.stop(Status.CALL)
