"""Sharing a process: with torch, with other models and copies of the library, and across a fork.

Each test runs its own interpreter, because what is loaded first cannot be undone.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

# The programs' common opening. A prompt this long reaches the kernels for large products.
HELPERS = """
import ctypes, hashlib, json, os, sys, threading, traceback

FOLDER, DEVICE = sys.argv[1:]
IDS = [7 * i % 512 for i in range(300)]

def load(**options):
    import ferrule
    defaults = {"device": DEVICE, "dummy_weights": True, "exact": True, "threads": 2}
    return ferrule.load(FOLDER, cache_tokens=2048, **defaults | options)

def answer(model):
    tokens = model.generate(IDS[:20], 12, temperature=1, seed=3, ignore_eos=True).token_ids
    return [hashlib.sha256(model.logits(IDS)).hexdigest(), tokens]

def report(value):
    print(json.dumps(value), flush=True)

def in_a_child(action):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.exit()  # through the interpreter's and the libraries' clean-up, as a worker's end is

def refusal(action):
    import ferrule
    try:
        action()
    except ferrule.Error as error:
        return str(error)
"""


@pytest.fixture
def run(config_only, device):
    """Runs a program, and returns what it reported."""

    def run_program(program, device=device):
        source = HELPERS + textwrap.dedent(program)
        command = [sys.executable, "-W", "ignore:This process", "-c", source, config_only, device]
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
            try:
                out, err = process.communicate(timeout=180)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)  # with a forked child that hangs
                raise
        assert process.returncode == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return run_program


@pytest.fixture
def expected(run):
    """The logits' digest and some sampled tokens, from a process with nothing else in it."""
    (alone,) = run("report(answer(load())); assert 'torch' not in sys.modules")
    assert len(set(alone[1])) > 1
    return alone


@pytest.mark.parametrize("first", ["ferrule", "torch"])
def test_beside_torch(run, expected, first):
    program = f"""
    def use_torch():
        import torch
        torch.manual_seed(0)
        matrix = torch.randn(300, 300, device=DEVICE).bfloat16()
        return (matrix @ matrix).float().sum().item()

    if {first == "torch"}:
        use_torch()
    model = load()
    report(answer(model))
    product = use_torch()
    report(answer(model))

    # Outside exact mode, the GPU's large products use a cuBLAS, of which torch brings its own.
    with load(exact=False) as fast:
        exact = model.logits(IDS)
        assert abs(fast.logits(IDS) - exact).max() <= 0.05 * abs(exact).max()
    model.close()
    assert use_torch() == product
    report(answer(load()))
    """
    assert run(program) == [expected] * 3


def test_two_models_at_once(run, expected):
    program = """
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: load(), range(2))
        for each in pool.map(answer, [one, other] * 3):
            report(each)
    one.close()
    report(answer(other))
    """
    assert run(program) == [expected] * 7


def test_two_copies_of_the_library(run, expected, build_dir, tmp_path):
    copy = tmp_path / "lib"
    shutil.copytree(build_dir / "lib" / "ferrule", copy / "ferrule")
    for library in (build_dir / "lib").glob("libferrule*.so"):
        shutil.copy(library, copy)
    program = f"""
    ctypes.CDLL(os.environ["FERRULE_LIBRARY"], os.RTLD_GLOBAL)  # as if the host linked to it
    one = load()
    for name in [name for name in sys.modules if name.startswith("ferrule")]:
        del sys.modules[name]
    os.environ["FERRULE_LIBRARY"] = {str(copy / "libferrule.so")!r}
    other = load()
    report([os.path.dirname(each.description["plugin_path"]) for each in (one, other)])
    report(answer(one))
    report(answer(other))
    one.close()
    report(answer(other))
    """
    folders, *answers = run(program)
    assert folders == [str(lib / "ferrule" / "plugins") for lib in (build_dir / "lib", copy)]
    assert answers == [expected] * 3


def test_the_library_never_calls_into_another_release(run, expected, build_dir, tmp_path):
    listing = ["nm", "-D", "--defined-only", "-j", build_dir / "lib" / "libferrule.so"]
    names = subprocess.check_output(listing, text=True).split()
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in names)
    other = tmp_path / "other.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", other]
    subprocess.run(command, input=source, text=True, check=True)
    program = f"ctypes.CDLL({str(other)!r}, os.RTLD_GLOBAL); report(answer(load()))"
    assert run(program) == [expected]


def test_a_child_of_a_parent_that_loaded_no_model(run, expected):
    program = """
    import ferrule

    ferrule.inspect(FOLDER, device=DEVICE)
    in_a_child(lambda: report(answer(load())))
    report(answer(load()))
    """
    assert run(program) == [expected] * 2


def test_a_child_of_a_parent_whose_model_is_busy_on_the_cpu(run, expected):
    program = """
    model = load(device="cpu")
    before = answer(model)
    busy = threading.Thread(target=model.generate, args=(IDS, 700), kwargs={"ignore_eos": True})
    busy.start()
    while not model.statistics()["running"] and busy.is_alive():
        pass

    def child():
        report(refusal(lambda: model.logits(IDS)))
        model.close()
        report(answer(load()))

    in_a_child(child)
    busy.join()
    assert answer(model) == before
    """
    refusal, in_child = run(program)
    assert "fork" in refusal
    assert in_child == expected


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("starter", ["load()", "__import__('torch').ones(1, device='cuda')"])
def test_a_child_forked_after_cuda_started(run, expected, starter):
    program = f"""
    held = {starter}

    def child():
        report(refusal(load))
        model = load(device="auto")
        report([model.description["device"]["kind"], model.description["warnings"]])
        report(answer(model))

    in_a_child(child)
    report(answer(held if hasattr(held, "generate") else load()))
    """
    refusal, (kind, (warning,)), in_child, in_parent = run(program)
    assert "fork" in refusal
    assert kind == "cpu"
    assert "running on the CPU" in warning
    assert "fork" in warning
    assert [in_child] == run("report(answer(load()))", device="cpu")
    assert in_parent == expected
