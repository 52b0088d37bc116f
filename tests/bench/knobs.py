"""Times the candidates behind kernels/cuda/knobs.cuh against the plain kernels, and checks them.

    python tests/bench/knobs.py BUILD_FOLDER STUDY... [--try 'BESIDE=15 UPSTEP=2'...]

For each study it runs the unit tests under each candidate, and then times those that passed. A
candidate's runs alternate with plain ones, since the card's clock drifts. Last come the profiles of
the plain kernels and of the fastest candidate. A study has a process of its own, so a hang costs it
alone. `--device cpu --shape small-lora` tries the script, though no knob then has any effect.
"""

import argparse
import faulthandler
import itertools
import math
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
GREEDY = {"temperature": 0, "ignore_eos": True}
LONGEST_TRIAL = 40  # seconds
DECODE_STEPS = 32


@dataclass
class Study:
    shape: str
    batch: int  # 0 for a prefill
    programs: str
    candidates: list
    exact: bool = False
    seeded: bool = False  # so that the routers spread the rows as in peers.py
    keeps_bits: bool = True


DELTAS = [
    *(f"{when}={mask}" for when in ("BEFORE", "BESIDE") for mask in (15, 1, 2, 4, 8)),
    *(f"{when}=15 {other}" for when in ("BEFORE", "BESIDE") for other in
      ("DCLUSTER=0", "DBLOCKS=132", "DSTAGES=3", "UPSTEP=2", "PARTS=2", "LONG_PARTS=4",
       "LOWERERS=72", "HEAVY=1", "DPRE=0")),
]  # fmt: skip
WIDE = ["QUADS=1", "LAG=500", "LAG=2000", "BAND=1024", "BAND=4096"]
EXPERTS = ["ESTREAM=1", "EROT=1", "EEARLY=1", "EPF=128 ELEAD=4", "EPF=256 ELEAD=4"]
SCANS = [f"SCAN={bits}" for bits in (1, 2, 4, 7)]
STUDIES = {
    "switch": Study("granite-switch-3b", 32, "deltas", DELTAS, keeps_bits=False),
    "switch-1": Study("granite-switch-3b", 1, "deltas", DELTAS[:10], keeps_bits=False),
    "nemotron": Study("nemotron-3-nano-30b-a3b", 0, "experts mamba2", EXPERTS + SCANS, seeded=True),
    "exact": Study("qwen3-8b", 0, "linear attention", [*WIDE, "TRIM=1", "TRIM=2"], exact=True),
    "prefill": Study("qwen3-8b", 0, "linear", WIDE),
}


def knobs_of(candidate):
    return dict(word.split("=") for word in candidate.split())


def passes_unit_tests(study, options, candidate):
    environment = os.environ | knobs_of(candidate) | {"FERRULE_TEST_DEVICE": options.device}
    for name in study.programs.split():
        command = ["timeout", "90", options.build / "bin" / f"test_kernels_{name}"]
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        if done.returncode:
            print(f"FAILED {name} under {candidate}, with {done.returncode}:\n", done.stderr[:400])
            return False
    return True


class Bench:
    def __init__(self, model, study, options, controls):
        self.model, self.study, self.epochs, self.knobs = model, study, itertools.count(1), {}
        ids = range(min(model.description["vocabulary"] - len(controls), 30000))
        length = options.context // (2 if study.batch else 1)
        self.prompts = [random.Random(i).choices(ids, k=length) for i in range(study.batch or 1)]
        for prompt, control in zip(self.prompts, itertools.cycle(controls), strict=False):
            prompt[0] = control

    def choose(self, candidate):
        """A new epoch discards the graphs, which hold the earlier choice."""
        faulthandler.dump_traceback_later(LONGEST_TRIAL, exit=True)
        for name in self.knobs:
            del os.environ[name]
        self.knobs = knobs_of(candidate) | {"EPOCH": str(next(self.epochs))}
        os.environ.update(self.knobs)

    def generate(self, tokens, **settings):
        if not self.study.batch:
            self.model.reset_prefix_cache()
        return self.model.generate(self.prompts, tokens, **GREEDY, **settings)

    def seconds(self, tokens):
        started = time.perf_counter()
        self.generate(tokens)
        return time.perf_counter() - started

    def measure(self, candidate):
        """The seconds of a step, and the likeliest tokens of the first."""
        self.choose(candidate)
        top = [each.logprobs[0] for each in self.generate(1, logprobs=8)]
        if not self.study.batch:
            return statistics.median(self.seconds(1) for _ in range(5)), top
        self.generate(4 + DECODE_STEPS)
        steps = [self.seconds(4 + DECODE_STEPS) - self.seconds(4) for _ in range(2)]
        return statistics.mean(steps) / DECODE_STEPS, top

    def ratio(self, candidate):
        print(f"{candidate:32}", end="")
        (plain, expected), (tried, top) = self.measure(""), self.measure(candidate)
        gap = max(
            abs(max(a.values()) - max(b.values())) for a, b in zip(top, expected, strict=True)
        )
        verdict = "same bits" if top == expected else f"top log-probability off by {gap:.2g}"
        print(f"{1e3 * tried:8.3f} ms against {1e3 * plain:8.3f}: {tried / plain:.3f}, {verdict}")
        return tried / plain if top == expected or not self.study.keeps_bits else math.inf

    def profile(self, candidate):
        from kernel_times import report_generation

        print(f"-- {candidate or 'plain'}")
        self.choose(candidate)
        report_generation(self.model, self.prompts, 16 if self.study.batch else 1)


def run_study(study, options):
    import ferrule
    import seeded_weights
    from peers import config_of

    sys.stdout.reconfigure(write_through=True, line_buffering=True)
    asked = options.candidates or study.candidates
    with ThreadPoolExecutor(min(12, os.cpu_count())) as pool:
        passed = pool.map(lambda each: passes_unit_tests(study, options, each), asked)
        candidates = list(itertools.compress(asked, passed))
    folder = ROOT / "tests/bench/shapes" / (options.shape or study.shape)
    limits = {"max_context": 4096, "max_sequences": 32, "cache_tokens": 48 * 1024}
    limits |= {"max_batch_tokens": 16384, "exact": study.exact}
    with ferrule.load(folder, options.device, dummy_weights=True, **limits) as model:
        if study.seeded:
            with tempfile.TemporaryDirectory() as scratch:
                shutil.copy(folder / "config.json", scratch)
                seeded_weights.write_shapes(scratch)
                seeded_weights.send(scratch, options.device, model.update_weights)
        bench = Bench(model, study, options, config_of(folder).get("adapter_token_ids", []))
        bench.generate(1)  # from here on, a decode finds its prompts cached
        ratios = {each: bench.ratio(each) for each in candidates}
        if options.device == "cuda":
            bench.profile("")
            bench.profile(min(ratios, key=ratios.get, default=""))
    sys.exit(int(candidates != asked or math.inf in ratios.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("build", type=Path)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--try", dest="candidates", nargs="+", help="instead of the study's own")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shape", help="instead of the study's own")
    parser.add_argument("--context", type=int, default=2048, help="of a prefill; half for decode")
    given = parser.parse_args()
    os.environ["FERRULE_LIBRARY"] = str(given.build.resolve() / "lib/libferrule.so")
    sys.path.insert(0, str(ROOT / "host-shims/python"))
    failed = []
    for name in given.studies:
        print(f"== {name}", flush=True)
        spawn = multiprocessing.get_context("spawn")
        child = spawn.Process(target=run_study, args=(STUDIES[name], given))
        child.start()
        child.join()
        failed += [name] * bool(child.exitcode)
    sys.exit(f"Failed: {' '.join(failed)}" if failed else 0)
