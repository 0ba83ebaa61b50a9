"""Recordings of real jobs, on which the exact verdicts are tested.

A live job's verdict depends on its host: where gloo is slow, a healthy job is rightly called
`comm_bound`. To record the jobs again, run this on an idle machine, in the folder `tests`. If a
test then fails, see whether the host added a real slowdown to that recording.

    python -m ddp.stored_jobs [NAME...]

The jobs whose names begin with `cuda_` need a GPU, and are recorded only if you name them.
"""

import atexit
import functools
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from ddp.recording.jobs import marked_line, run_to_the_end
from support import FIXTURES, ROOT

from torchshim import ddp

SCRIPTS, STORE = Path(__file__).with_name("recording"), FIXTURES / "recorded-jobs"
DEMO = ROOT / "examples" / "digits"
SHARED_FAULTS = ["healthy", "slow_batch", "logging_on_all", "save", "logging", "slow_layer"]
RANKS = {"ddp": 2, "replicate": 2, "fsdp": 3, "tensor": 2, "by_hand": 3, "alone": 0}
FAULTS_OF = dict.fromkeys(RANKS, SHARED_FAULTS) | {
    "ddp": [*SHARED_FAULTS, "logging_after_backward", "uneven", "collector", "leak"],
    "alone": [*SHARED_FAULTS[:4], "collector", "leak"],
}
SLOWDOWNS = """
    healthy eval eval_of_a_copy norm_accum synced_accum gan joined data norm_accum_data
    norm_accum_forward reentrant_forward backward logged_optimizer gan_forward chained_forward
    chained_first_backward starved starved_workers comm rotating rotating_rows save save_barrier gc
    eval0 drift
"""
SHARED_CUDA_FAULTS = ["healthy", "starved", "data", "forward", "logging"]
CUDA_FAULTS_OF = dict.fromkeys(["fsdp", "fsdp1", "tensor", "by_hand"], SHARED_CUDA_FAULTS) | {
    "ddp": [
        *SHARED_CUDA_FAULTS,
        *("healthy_norm", "item", "scaled", "hidden_loader", "data_norm", "data_and_item"),
        *("backward", "logging_on_all", "save", "leak"),
    ],
    "alone": ["healthy", "item", "hidden_loader", "starved", "logging_on_all", "save", "leak"],
}
# The number of ranks, the options of `torchshim record`, the script and its arguments.
JOBS = {kind: (RANKS[kind], [], "any_job.py", [kind, *FAULTS_OF[kind]]) for kind in RANKS} | {
    "slowdowns": (3, [], "faulty_job.py", SLOWDOWNS.split()),
    "leaks": (2, [], "any_job.py", ["ddp", "leak_and_7", "leak_and_30"]),
    "sampled": (2, ["--every", 8], "faulty_job.py", ["rotating", "save"]),
    "causes": (2, [], "causes_job.py", []),
    "accelerate": (2, [], "accelerate_job.py", []),
    "lightning": (2, [], "lightning_job.py", []),
    "demo": (2, [], DEMO / "train.py", [os.devnull]),
}
CUDA_JOBS = {
    f"cuda_{kind}": (2 * (kind != "alone"), [], "cuda_job.py", [kind, *faults])
    for kind, faults in CUDA_FAULTS_OF.items()
}
GRAPH_FAULTS = ["graph_healthy", "graph_starved", "whole_graph_healthy", "whole_graph_starved"]
CUDA_JOBS |= {
    f"cuda_graph_{kind}": (ranks, [], "cuda_job.py", [kind, *GRAPH_FAULTS])
    for kind, ranks in [("alone", 0), ("ddp", 1)]
}
ALL_JOBS = JOBS | CUDA_JOBS


def record(name, folder):
    ranks, flags, script, arguments = ALL_JOBS[name]
    env = {"STEPS": "12", "LATE": "0.2"} if name in ("accelerate", "lightning") else {}
    command = SCRIPTS / script, *arguments
    assert not any(run_to_the_end(ranks, folder, *command, flags=flags, env=env))
    return folder


def store(name):
    """The script is kept too, so that its line numbers stay those of the recording."""
    script = SCRIPTS / ALL_JOBS[name][2]
    places = {
        script.parent: "/src",
        sys.prefix: "/venv",
        sys.base_prefix: "/usr",
        ROOT: "/checkout",
    }
    with tempfile.TemporaryDirectory() as folder:
        files = sorted(record(name, Path(folder)).glob("*.jsonl"))
        with zipfile.ZipFile(STORE / f"{name}.zip", "w", zipfile.ZIP_LZMA) as archive:
            archive.write(script, script.name)
            for file in files:
                text = file.read_text()
                for place, short in places.items():
                    text = text.replace(f'"{place}/', f'"{short}/')
                archive.writestr(file.name, text)


@functools.cache
def stored(name):
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    shutil.unpack_archive(STORE / f"{name}.zip", folder.name)
    return Path(folder.name)


def stored_place(name, word):
    """The file and line, as the recording has them, whose comment has that word."""
    script = Path(ALL_JOBS[name][2]).name
    return f"/src/{script}", marked_line(stored(name) / script, word)


def records_of(folder, fault):
    return [snapshot for snapshot in ddp.read(folder) if snapshot.model.split(".")[0] == fault]


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        store(name)
