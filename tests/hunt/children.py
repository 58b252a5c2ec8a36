"""Runs programs in child processes, so that a crash or a hang is one finding."""

import faulthandler
import gc
import multiprocessing
import queue
import resource
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.hunt.trial import Outcome, run_program

SECONDS_FOR_A_PROGRAM = 120
_UNWRITTEN = "# The program was still being written."
_MOST_BYTES = 6 << 30
#: torch's caches grow with every program.
_PROGRAMS_FOR_A_CHILD = 1000


def hunt(target, make_program, seeds, jobs=1, seconds=SECONDS_FOR_A_PROGRAM):
    """Yields, in order, each seed with its program's text and its `Outcome`."""
    children = [_Child(target, make_program, seconds) for _ in range(jobs)]
    idle = queue.SimpleQueue()
    for child in children:
        idle.put(child)

    def run(seed):
        child = idle.get()
        try:
            return seed, *child.run(seed)
        finally:
            idle.put(child)

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(run, seeds)
    finally:
        pool.shutdown(cancel_futures=True)
        for child in children:
            child.stop()


class _Child:
    def __init__(self, target, make_program, seconds):
        self._arguments, self._seconds = (target, make_program), seconds
        self._process = None

    def run(self, seed):
        """Writing a program runs it in eager. If that crashes in a new process too, the fault is
        PyTorch's own. If not, an earlier program has damaged the process."""
        text, outcome = self._run(seed)
        if text == _UNWRITTEN and "crashed" in outcome.finding and self._run(seed)[0] == text:
            return text, Outcome(left_to_host={"PyTorch itself crashes on the program"})
        return text, outcome

    def _run(self, seed):
        if self._process is None:
            self._start()
        text = _UNWRITTEN
        try:
            self._pipe.send(seed)
            text = self._receive(SECONDS_FOR_A_PROGRAM)
            outcome = self._receive(self._seconds)
        except TimeoutError:
            self.stop()
            return text, Outcome(f"the process hung for {self._seconds} s")
        except (EOFError, ConnectionError):
            self._process.join()
            code = self.stop()
            ending = signal.Signals(-code).name if code < 0 else f"status {code}"
            return text, Outcome(f"the process crashed with {ending}")
        self._served += 1
        if self._served == _PROGRAMS_FOR_A_CHILD:
            self.stop()
        return text, outcome

    def stop(self):
        """Returns the exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.join()
        self._pipe.close()
        return process.exitcode

    def _start(self):
        # The server has torch imported, so a child is soon replaced.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        self._process.start()
        self._served = 0
        theirs.close()

    def _receive(self, seconds):
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()


def _serve(pipe, target, make_program):
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    warnings.simplefilter("ignore")
    gc.freeze()
    while True:
        seed = pipe.recv()
        torch.set_num_threads(1)
        program = make_program(seed)
        pipe.send(str(program))
        torch.set_num_threads(program.threads)
        pipe.send(run_program(program, target))
