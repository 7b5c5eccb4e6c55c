"""Measure a run inside the server, apart from what any pack says about itself, and tell the client."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from h3_common.host.options import add_wrapper
from h3_common.node.report import Reporter
from h3_common.run.layer import BlockArgs, Call, Layer
from h3_common.run.patch import Run, patch_guider
from h3_common.run.stages import Stage

from . import bench
from .memory import Peak, measuring
from .server import READING

_NAME = "h3-kit meter"


class BlockCounter(Layer):
    blocks = 0

    def reads_rows(self, call: Call, index: int) -> bool:
        return False

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        self.blocks += 1


class PeakMeter(Layer):
    """Measures the last model call."""

    def __init__(self) -> None:
        self.peak, self._measuring = Peak(), ExitStack()

    def before_call(self, call: Call) -> None:
        self.peak = self._measuring.enter_context(measuring(call["latents"][0].device))

    def watches_blocks(self, call: Call) -> bool:
        return False

    def end_call(self, call: Call) -> None:
        self._measuring.close()


class Stopwatch:
    """A wrapper of the sampler, which starts when the weights are already loaded."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self.seconds = clock, 0.0

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        started = self._clock()
        samples = executor(*args, **kwargs)
        samples.flatten()[0].item()  # Reading a value waits for the device.
        self.seconds += self._clock() - started
        return samples


def attach(guider: Any, memory: bool, processor_time: bool = False) -> Any:
    clock = bench.clock if processor_time else time.perf_counter
    return patch_guider(guider, _NAME, Reporter(_NAME), partial(_scope, memory, clock))


@contextmanager
def _scope(memory: bool, clock: Callable[[], float], run: Run) -> Iterator[None]:
    from server import PromptServer

    counter, meter, stopwatch = BlockCounter(), PeakMeter(), Stopwatch(clock)
    run.add_layer(Stage.COUNT, counter)
    if memory:
        run.add_layer(Stage.MEASURE, meter)
    add_wrapper(run.options, "sampler_sample", _NAME, stopwatch, outermost=True)
    yield
    evaluations = counter.blocks / len(run.net.blocks)
    reading = {"evaluations": evaluations, "seconds": stopwatch.seconds, "peak_bytes": meter.peak.bytes}
    PromptServer.instance.send_sync(READING, reading, PromptServer.instance.client_id)
