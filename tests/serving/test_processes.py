"""A bundle in the processes that people serve from."""

import copy
import itertools
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tunemill
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.errors import TunemillError
from tunemill.importer.stage import import_module
from tunemill.runtime.native import NativeStep

ROOT = Path(__file__).parents[2]
PREAMBLE = """
import os, sys, threading, time
from pathlib import Path
import numpy as np
import tunemill

def call(model):
    np.testing.assert_allclose(model(np.load("tokens.npy"))[1], np.load("means.npy"), atol=1e-4)

def thread_names():
    return sorted((each / "comm").read_text().strip() for each in Path("/proc/self/task").iterdir())

def in_child(function):
    if not (child := os.fork()):
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def torch_operation():
    import torch
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
"""


@pytest.fixture
def folder(static, tmp_path):
    shutil.copytree(static.bundle, tmp_path / "bundle")
    np.save(tmp_path / "tokens.npy", static.tokens)
    np.save(tmp_path / "means.npy", static.module(static.tokens)[1])
    return tmp_path


def as_users_have_it(**variables):
    """The other tests make idle threads sleep, which would hide what is tested here."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    return kept | {"OPENBLAS_NUM_THREADS": "1"} | variables


def run(folder, script, **variables):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)]
    subprocess.run(command, cwd=folder, env=as_users_have_it(**variables), check=True, timeout=200)


def test_idle_workers_sleep_and_do_not_pile_up_with_a_thread_per_request(folder):
    script = """
    model = tunemill.load("bundle", threads=2)
    for _ in range(50):
        request = threading.Thread(target=call, args=[model])
        request.start()
        request.join()
    started = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - started < 0.02
    assert len(thread_names()) == 2 and "tunemill" in thread_names()
    in_child(lambda: call(model))
    del model, request
    assert len(thread_names()) == 1
    call(alone := tunemill.load("bundle", threads=1))
    assert len(thread_names()) == 1
    """
    run(folder, script, TVM_NUM_THREADS="8")


def test_beside_torch_its_threads_are_used_even_across_forks(folder):
    script = """
    torch_operation()
    before = thread_names()
    in_child(lambda: call(tunemill.load("bundle", threads=2)))  # OpenMP's workers are lost there
    call(model := tunemill.load("bundle", threads=2))
    assert thread_names() == before
    in_child(lambda: (call(model), torch_operation(), in_child(lambda: call(model))))
    torch_operation()
    call(model)

    # OMP_PROC_BIND has pinned this thread to one CPU.
    assert len(os.sched_getaffinity(0)) == 1
    assert tunemill.load("bundle").threads == int(os.environ["EXPECTED"])
    """
    expected = subprocess.check_output(
        [sys.executable, "-c", "import tunemill; print(tunemill.load('bundle').threads)"],
        cwd=folder,
        text=True,
    )
    run(folder, script, OMP_PROC_BIND="close", OMP_PLACES="threads", EXPECTED=expected)


def test_workers_keep_to_the_cpus_that_a_forked_child_is_pinned_to(folder):
    script = """
    call(model := tunemill.load("bundle", threads=2))

    def pinned():
        os.sched_setaffinity(0, one := {min(os.sched_getaffinity(0))})
        call(model)
        masks = [os.sched_getaffinity(int(each)) for each in os.listdir("/proc/self/task")]
        assert masks == [one, one]

    in_child(pinned)
    """
    run(folder, script)


def test_with_omp_proc_bind_other_callers_are_not_kept_to_the_first_cpu(folder):
    script = """
    everywhere = os.sched_getaffinity(0)
    torch_operation()
    model, seen, tokens = tunemill.load("bundle", threads=1), [], np.load("tokens.npy")

    def serve():
        while everywhere not in seen:
            model(tokens)
        seen.append(os.sched_getaffinity(0))

    (request := threading.Thread(target=serve)).start()
    while everywhere not in seen:
        time.sleep(0.001)
        seen.append(os.sched_getaffinity(request.native_id))
    request.join()
    assert len(seen[-1]) == 1
    """
    run(folder, script, OMP_PROC_BIND="close", OMP_PLACES="threads")


def test_a_failed_open_does_not_reach_another_models_library(folder, varying):
    script = """
    import ctypes
    first = ctypes.CDLL(os.environ["OTHER"] + "/libmodel.so", ctypes.RTLD_GLOBAL)
    assert not ctypes.CDLL("bundle/libmodel.so").tunemill_open(b"nowhere", 0)
    """
    run(folder, script, OTHER=str(varying.bundle))


def test_copying_another_bundle_over_a_loaded_one_changes_nothing(folder, varying):
    script = """
    import subprocess
    call(model := tunemill.load("bundle"))
    subprocess.run(["cp", "-r", os.environ["OTHER"] + "/.", "bundle"], check=True)
    call(model)
    assert tunemill.load("bundle")(np.zeros((1, 3), np.int64))[0].shape == (1, 3, 256)
    for file in Path("bundle").iterdir():
        file.write_bytes(b"")
    call(model)
    """
    run(folder, script, OTHER=str(varying.bundle))


def test_processes_share_one_copy_of_the_weights(folder):
    script = """
    def segments():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sorted(line.split()[4] for line in lines if "/SYSV" in line)

    call(model := tunemill.load("bundle"))
    if len(sys.argv) == 1:
        import subprocess
        assert len(segments()) == 1
        subprocess.run([*sys.orig_argv, *segments()], check=True)
    else:
        assert segments() == sys.argv[1:]
    """
    run(folder, script)


def manual_example(heading):
    section = (ROOT / "docs" / "serving.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def test_gunicorn_serves_the_manuals_app_after_warming_up_and_forking(varying, tmp_path):
    shutil.copytree(varying.bundle, tmp_path / "bundle")
    (tmp_path / "app.py").write_text(manual_example("With gunicorn"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=2", "--threads=2", f"--bind=fd://{listener.fileno()}"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "app:app"],
            cwd=tmp_path,
            env=as_users_have_it(HOME=str(tmp_path)),
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(tokens):
        with direct.open(url, json.dumps(tokens.tolist()).encode(), timeout=60) as response:
            return torch.tensor(json.load(response))

    requests = [torch.randint(2000, (1 + number % 3, 2 + number)) for number in range(15)]
    try:
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(ask, requests))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            ask(torch.tensor([[1, 2000]]))
    finally:
        server.terminate()
        server.wait()
    for tokens, answer in zip(requests, answers, strict=True):
        torch.testing.assert_close(answer, varying.module(tokens)[0], atol=1e-4, rtol=0)


def test_the_runtimes_wheel_serves_with_numpy_alone(folder, varying):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT / "serving", check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    for name in ("numpy", "numpy.libs"):
        (folder / "site" / name).symlink_to(Path(np.__file__).parents[1] / name)
    script = f"""
    import copy, pickle
    assert "site" in Path(tunemill.__file__).parts
    call(pickle.loads(pickle.dumps(tunemill.load("bundle"))))
    assert "seq from 2 to 16" in repr(copy.deepcopy(tunemill.load({str(varying.bundle)!r})))
    """
    command = [sys.executable, "-S", "-c", PREAMBLE + textwrap.dedent(script)]
    subprocess.run(command, cwd=folder, env={"PYTHONPATH": str(folder / "site")}, check=True)


def test_loading_imports_neither_torch_nor_tvm_where_they_are_installed(folder):
    script = """
    call(tunemill.load("bundle"))
    assert not {"torch", "tvm", "tvm_ffi", "pydantic"} & set(sys.modules)
    """
    run(folder, script)


def test_a_model_can_be_copied_and_pickled_until_its_bundle_is_replaced(static, varying, folder):
    model = tunemill.load(folder / "bundle", threads=1)
    assert "(tokens: int64[2, 32]), threads=1" in repr(model)
    pickled, clones = pickle.dumps(model), [copy.copy(model), copy.deepcopy(model)]
    del model
    for clone in (*clones, pickle.loads(pickled)):
        assert clone.threads == 1
        torch.testing.assert_close(clone(static.tokens), static.module(static.tokens))
    shutil.copytree(varying.bundle, folder / "bundle", dirs_exist_ok=True)
    with pytest.raises(TunemillError, match="has been replaced"):
        pickle.loads(pickled)


def test_int32_indices_and_more_rows_than_max_are_taken(varying):
    model = tunemill.load(varying.bundle)
    assert "(tokens: int64[batch, seq]), batch from 1, seq from 2 to 16" in repr(model)
    for tokens in (torch.randint(2000, (rows, 9), dtype=torch.int32) for rows in (3, 40)):
        torch.testing.assert_close(model(tokens), varying.module(tokens))
        np.testing.assert_array_equal(model(tokens=tokens.numpy())[1], model(tokens)[1])
    with pytest.raises(TunemillError, match="batch is 0, and the bundle takes 1 or more"):
        model(torch.zeros(0, 9, dtype=torch.int64))


def test_the_library_routes_a_call_as_the_report_says(varying):
    model = tunemill.load(varying.bundle)
    dynamic = model.manifest.program.dynamic
    kernels = KernelList.read(varying.bundle / KERNELS_FILE).kernels
    totals = model.library.time_kernels(len(kernels))
    for batch, seq in itertools.product(range(1, 8), range(2, 17)):
        totals.fill(0)
        model(np.zeros((batch, seq), np.int64))
        runs = dict.fromkeys((kernel.segment for kernel in kernels), 0)
        for piece in dynamic.routes.pieces({"batch": batch, "seq": seq}):
            for step in dynamic.graphs[piece.program].steps:
                runs[step.name] = runs.get(step.name, 0) + piece.count
        assert totals[:, 1].tolist() == [each.calls * runs[each.segment] for each in kernels]


def test_a_bundle_with_pytorch_steps_runs_its_kernels_natively_too(build, tmp_path):
    class Factoring(nn.Linear):
        def forward(self, x):
            return super().forward(torch.linalg.qr(super().forward(x)).R)

    module, x = Factoring(8, 8).requires_grad_(False), torch.randn(8, 8)
    import_module(module, (x,), tmp_path, check=False)
    bundle = build(tmp_path)
    model = tunemill.load(bundle)
    assert model.manifest.fallback_ops and not (bundle / "libmodel.so").exists()
    assert model.library and not model.machines
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), module(x))
    with torch.autocast("cpu"):
        answer = model(x)
    torch.testing.assert_close(answer, module(x))
    with pytest.raises(TunemillError, match="takes float32, and PyTorch gave it"):
        NativeStep(model.library, "tvm0").run([x.bfloat16()], True)


def test_tvms_own_pool_raises_after_a_fork_where_it_would_hang(folder):
    script = """
    from tunemill.errors import TunemillError
    from tunemill.runtime.threads import use_threads

    def refused():
        with np.testing.assert_raises_regex(TunemillError, "lost in a fork"):
            use_threads(2)

    from tunemill.support.quick_import import import_tvm_without_torch
    import_tvm_without_torch()
    in_child(lambda: use_threads(2))
    use_threads(2)
    in_child(refused)
    """
    run(folder, script)
