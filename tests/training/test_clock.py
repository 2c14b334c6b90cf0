import time

import torch

from nemo_kd.training.speed import clock_without_compiling


def test_the_clock_stands_still_while_torch_compiles():
    def slow_compiler(graph, inputs):
        time.sleep(0.2)
        return graph

    def lag():
        return time.perf_counter() - clock_without_compiling()

    before = lag()
    with torch.compiler.set_stance("default"):
        torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(2))
    assert lag() - before > 0.1
