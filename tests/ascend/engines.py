"""Real vllm-ascend engines on the stand-in NPU.

    with AscendEngine("0.35.0rc1", "window", kv_transfer_config=connector()) as engine: ...

It is the harness's `Engine`, forked from a process of its own for each release.
"""

import os

from tests.support.ascend import RELEASES, STAND_IN, device_environment, engine_environment, vllm_ascend
from tests.support.harness import Engine, check, prompt
from tests.support.process import Process

__all__ = ["RELEASES", "STAND_IN", "device_environment", "engine_environment", "vllm_ascend"]
"""What the tests take from the shared support, beside the names that are defined here."""

BLOCK = 128
"""The tokens in a block, which vllm-ascend fixes."""
STEP = HIT = 2 * BLOCK
"""A step ends where a hit on `PROMPT` does, so a hit and a recompute round alike even in 16 bits."""
PROMPT = prompt(300)
NEW_TOKENS = 3

CPU_TWINS = {"window": {"hf_overrides": {"sliding_window": 65}}}
"""What makes the CPU platform compute the same. vllm-ascend's window is one token longer than the model's."""


class AscendEngine(Engine):
    """The harness's `Engine` on this release of vllm-ascend.

    What `forget` writes into the pages stays queued, so it spoils a load that does not wait for the model.
    """

    def __init__(self, release, model="llama", *, additional_config=None, prepare=None, **arguments):
        self.family = model
        # vllm-ascend writes files into the home directory and the current one.
        scratch = os.environ["XDG_RUNTIME_DIR"]
        ascend = {"enable_cpu_binding": False, "ascend_log_path": scratch} | (additional_config or {})

        def enter():
            os.chdir(scratch)
            if prepare:
                prepare()

        defaults = {"block_size": BLOCK, "max_num_batched_tokens": STEP, "max_num_seqs": 2}
        super().__init__(
            model,
            import_env=engine_environment(release),
            additional_config=ascend,
            prepare=enter,
            **defaults | arguments,
        )

    def check(self, pooled, output=None):
        """Asserts the hit on `PROMPT`, and that the tokens are the CPU platform's. Returns the output."""
        output = output or self.generate(PROMPT, max_tokens=NEW_TOKENS)
        options = {"max_tokens": len(output.tokens), "engine": CPU_TWINS.get(self.family)}
        check(output, pooled, PROMPT, self.family, **options)
        return output


def on_the_device(release, function):
    """Returns `function(child)`, run in a new process that has the stand-in NPU and this release."""
    with Process(import_env=engine_environment(release)) as process:
        return process.execute(function)
