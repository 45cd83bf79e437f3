"""Check the kernels for Intel Arc without the card. Run it through `make xpu-check`; docs/intel.md explains it."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_TOOLS = Path(sys.prefix)
os.environ.pop("TRITON_INTERPRET", None)
os.environ |= {
    "LD_LIBRARY_PATH": str(_TOOLS / "lib"),  # it takes effect in the workers
    "OCL_ICD_VENDORS": str(_TOOLS / "lib/libintelocl.so"),
    "PYOPENCL_NO_CACHE": "1",
    "TRITON_CACHE_DIR": str(_TOOLS.parent / "triton"),
    "TRITON_DISABLE_LINE_INFO": "1",  # so an edit that moves lines leaves the binaries, and their reports, as they are
    "OMP_NUM_THREADS": "1",
}

from strata_triton.kernels import gpu  # noqa: E402 - Triton reads the environment when it is imported
from strata_triton.kernels.formats.layouts import SUPPORTED  # noqa: E402
from strata_triton.kernels.parity.suites import MAIN_TYPES  # noqa: E402
from tests.support.launches import model_files  # noqa: E402

from . import controls, decode_cost, driver, engine, judge, tasks, tools  # noqa: E402
from .cards import CARDS  # noqa: E402
from .report import Report  # noqa: E402

# In their place Intel takes `_matvec_kernel`, the fused GEMM and `_head_matmul_kernel`.
_NVIDIA_ONLY = {"_gate_up_kernel", "_down_kernel", "_staged_dense_kernel", "_head_matvec_kernel"}


def arguments():
    parser = argparse.ArgumentParser(prog="xpu-check", description=__doc__)
    parser.add_argument("form", choices=["short", "full", "candidates"])
    parser.add_argument("--types", nargs="*", choices=SUPPORTED, metavar="TYPE", help="in place of the form's own")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def llvm_options(short):
    """For the CPU's OpenCL compiler. Most kernels run once, so optimizing them would take longer than it saves."""
    options = ["-sycl-barrier-copy-instruction-threshold=0"]  # copying instructions past a barrier can crash it
    options += ["-optimize-regalloc=false", "-regalloc=fast", "-disable-block-placement", "-disable-copyprop"]
    options += ["-disable-machine-sink", "-disable-machine-licm", "-disable-machine-cse"]
    if short:  # it halves a build but triples a run, which pays only for small runs
        options.append("-combiner-disabled")
    return " ".join(options)


def submit(pool, work, short):
    """Tasks of one name go to one worker, which then builds what they share once."""
    groups = defaultdict(list)
    for task, card in work:
        groups[str(task.check)].append((task._replace(by_driver=task.default and not short), card))
    return [pool.submit(judge.carry_out_all, group) for group in groups.values()]


def start(pool, folder, form, names):
    """Returns futures of findings, and by family the kernels that the engine launches and a check must run.

    The short form takes Battlemage, and Alchemist only for the kernels that Battlemage never launches.
    """
    short, by_type, by_engine, launched = form == "short", [], [], {}
    for card in [CARDS["battlemage"]] if short else CARDS.values():
        driver.pretend(card)
        by_type += [(task, card) for name in names for task in tasks.of_type(name, short)]
        if form == "candidates":
            by_type += [(task, card) for name in names for task in tasks.of_candidates(name, card.family)]
    jobs = submit(pool, by_type, short)
    jobs += [pool.submit(decode_cost.of_type, name) for name in names]
    jobs += [pool.submit(decode_cost.of_type, name, ["dense"]) for name in decode_cost.DENSE_TYPES if short]

    files = model_files(folder, with_demo=not short)
    for card in CARDS.values():
        driver.pretend(card)
        more, kernels = tasks.of_the_engine(files, short, [task for task, task_card in by_type if task_card == card])
        if short and card.family == "alchemist":
            kernels -= launched["battlemage"]
            more = [task for task in more if kernels & tasks.kernels_of(task.check)]
        by_engine += [(task, card) for task in more]
        launched[card.family] = kernels
    jobs += submit(pool, by_engine, short)
    if not short:
        for architecture in ("qwen3moe", "qwen4exp"):
            jobs += [pool.submit(engine.whole_model, folder, card, architecture) for card in CARDS.values()]
        jobs.append(pool.submit(controls.run))
    return jobs, launched


def main():
    given, report = arguments(), Report()
    print(tools.versions(), flush=True)
    os.environ["CL_CONFIG_LLVM_OPTIONS"] = llvm_options(given.form == "short")
    pool = ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # no stored tuning or checks
        try:
            names = given.types or (MAIN_TYPES if given.form == "short" else SUPPORTED)
            jobs, launched = start(pool, Path(folder), given.form, names)
            for job in jobs:
                for card, key, finding in job.result():
                    report.add(card.family, key, finding)
        finally:
            pool.shutdown(cancel_futures=True)
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(gpu.__file__).parent.rglob("*.py"))
    return report.conclude(launched, written=set(re.findall(r"def (_\w+_kernel)\(", sources)) - _NVIDIA_ONLY)


if __name__ == "__main__":
    sys.exit(main())
