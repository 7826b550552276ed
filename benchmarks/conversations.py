"""The command `benchmarks.ab` on the CPU platform, with stores of its own."""

import subprocess
import sys
import tempfile

from benchmarks import MODEL
from benchmarks.ab import NO_HITS
from benchmarks.contenders import patient_master, peer_files
from benchmarks.figures import require
from tests.support.harness import checkpoint
from tests.support.node_server import node_server
from tests.support.process import ROOT, environment

WORK = "--conversations=3 --turns=3 --first-tokens=512 --turn-tokens=64 --answer-tokens=4 --rounds=2"
SMALL = "--conversations=2 --turns=2 --first-tokens=512 --turn-tokens=8 --answer-tokens=1 --rounds=1"
ENGINE = (
    "--dtype=float32 --enforce-eager --block-size=16 --max-num-seqs=8 --kv-cache-memory-bytes=64M "
    "--max-model-len=704 --num-gpu-blocks-override=48"
)
"""Its own cache holds one conversation."""


def main(small: bool = False) -> None:
    model, work = (checkpoint("llama"), f"{SMALL} --connectors kvpool none") if small else (MODEL, WORK)
    command = [sys.executable, "-m", "benchmarks.ab", model, *f"{work} --concurrency=1 -- {ENGINE}".split()]
    with patient_master() as master, node_server("512MiB") as pool, tempfile.TemporaryDirectory() as logs:
        env = environment(
            peer_files(master, own_memory=2**29) | {"KVPOOL_CONFIG": pool.config, "TMPDIR": logs}
        )
        printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    print(printed, end="")
    require(small or "against mooncake" in printed, "the peer did not run")
    require(NO_HITS not in printed, "a connector loaded nothing")
