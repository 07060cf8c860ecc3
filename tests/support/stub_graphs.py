"""The stub driver with CUDA graphs, in a command and in all its workers.

A graph's first launch runs on the simulator when its output is asked for. The clock is made up: a launch takes 1000 us,
and 1100 us without dependent launch.
"""

import atexit
import ctypes
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

from support import stub_driver

SITE = "import sys; sys.modules['torch'] = None\nfrom support.stub_graphs import install\ninstall()\n"


def environment(folder):
    env = stub_driver.environment(folder)
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{stub_driver.CUDA_HOME}/include"]
    subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-o", env["LD_PRELOAD"]], check=True)
    Path(folder, "sitecustomize.py").write_text(SITE)
    return env | {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}"}


def run_command(env, *arguments):
    command = [sys.executable, "-c", "from tirx_cuda.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)


class GraphDriver(stub_driver.StubDriver):
    def __init__(self):
        super().__init__()
        self._capturing, self._graphs, self._clock = {}, {}, ctypes.c_double.in_dll(self._library, "stub_clock")
        self._was_copied = False

    def _listen(self, name, words, count):
        if status := super()._listen(name, words, count):
            traceback.print_exception(self.failures[-1])
        return status

    def _run(self, launch, parameters):
        if not self._capturing:
            return
        recorded = self._capturing[launch.stream]  # a launch on any other stream would miss the graph
        with mock.patch("tirx_cuda.sim.launch") as simulate:
            if not recorded:
                super()._run(launch, parameters)
        recorded.append((launch, simulate.call_args))

    def _copy(self, size):
        assert not self._capturing
        self._was_copied = True

    def _begin_capture(self, stream):
        assert stream
        self._capturing[stream], self._was_copied = [], False

    def _end_capture(self, stream, graph):
        self._graphs[graph] = self._capturing.pop(stream)

    def _instantiate(self, graph, executable):
        self._graphs[executable] = self._graphs[graph]

    def _destroy(self, graph):
        del self._graphs[graph]

    def _wait(self, stream):
        assert not self._capturing
        if self.calls[-2] == "copy":  # to or from the host
            self._was_copied = False

    def _replay(self, executable, stream):
        from tirx_cuda import sim

        launches = self._graphs[executable]
        assert stream == 0
        if self._was_copied:
            _, call = launches[0]
            sim.launch(*call.args, **call.kwargs, checks=False)
        self._clock.value += sum(1.0 if launch.dependent else 1.1 for launch, _ in launches)


def install():
    atexit.register(GraphDriver().close)
