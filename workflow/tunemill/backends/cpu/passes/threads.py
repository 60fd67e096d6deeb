"""Run a parallel loop on fewer threads than the runtime has.

TVM shares a loop's jobs among all threads. So a schedule marks the loop with its number of threads,
and this pass gives it that many iterations. TVM's own pipeline ignores the mark.

    parallel for thread in threads:
        for job in the thread's share
"""

import tvm_ffi
from tvm import tirx

from tunemill.support.rewriting import find, replace_variables

THREADS = "tunemill.threads"


def thread_limit(body: tirx.Stmt) -> int:
    """The most threads that a scheduled kernel asks for, or 0 for all."""
    marks = (loop.annotations for loop in find(body, tirx.For))
    return max((int(each[THREADS]) for each in marks if THREADS in each), default=0)


def limit_threads(body: tirx.Stmt) -> tirx.Stmt:
    def visit(loop: tirx.For) -> tirx.For:
        if THREADS not in loop.annotations:
            return loop
        jobs, dtype = int(loop.extent), loop.loop_var.ty.dtype
        share = -(-jobs // int(loop.annotations[THREADS]))
        thread, step = tirx.Var("thread", dtype), tirx.Var("step", dtype)
        job = thread * share + step
        work = tirx.IfThenElse(job < jobs, replace_variables(loop.body, {loop.loop_var: job}), None)
        own = tirx.For(step, loop.min, tirx.const(share, dtype), tirx.ForKind.SERIAL, work)
        return tirx.For(thread, loop.min, tirx.const(-(-jobs // share), dtype), loop.kind, own)

    return tvm_ffi.structural_map(body, (tirx.For, visit))
