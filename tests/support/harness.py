"""Real vLLM engines for tests, each in its own process, on the CPU platform and a tiny checkpoint.

    pytestmark = pytest.mark.engine

    def test_a_prefix_comes_back():
        tokens = prompt(200, seed=1)
        with Engine("llama", kv_transfer_config=connector(backend="valkey", valkey={"url": url})) as engine:
            assert engine.generate(tokens).pooled == 0
            engine.forget()                     # waits for the saves, then empties vLLM's own prefix cache
            output = engine.generate(tokens)
            assert (output.pooled, output.tokens) == (192, reference("llama", tokens))

    with Server("llama", "--kv-transfer-config", json.dumps(connector())) as server:   # `vllm serve`
        server.generate(tokens), server.metric("vllm:num_preemptions_total"), server.get("/metrics")

A model is a path or one of `llama`, `mla`, `window`, `mamba` and `llava` (whose prompts are
`{"prompt": "w5 <image> w6", "multi_modal_data": {"image": ...}}`). `Engine` takes any argument of `LLM`.
Both take `env` and `netns`, and have `log`, `kill()` and `close()`. The first engine of a run costs
one import of vLLM, and each later one about a second. The tests of one file share a default node server,
unless they ask for the `runtime_dir` fixture.
"""

import atexit
import json
import os
import pickle
import random
import signal
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import SPECIAL_TOKENS, VOCABULARY, checkpoint
from tests.support.driver import Driver, Output
from tests.support.process import PATIENCE, EngineError, Process, wait_until
from tests.support.servers import free_port

__all__ = [
    "Engine",
    "EngineError",
    "Server",
    "check",
    "checkpoint",
    "connector",
    "prompt",
    "reference",
    "saved",
    "wait_for_hit",
    "wait_until",
]

DEFAULTS = {
    "dtype": "float32",  # So that how a prompt is cut into steps does not change the greedy tokens.
    "block_size": 16,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 32 << 20,
    "enforce_eager": True,
}


def prompt(length, seed=0):
    """Random token ids. A shorter prompt is a prefix of a longer one with the same seed."""
    return random.Random(seed).choices(range(len(SPECIAL_TOKENS), VOCABULARY), k=length)


def connector(role="kv_both", **settings):
    """A `kv_transfer_config` with these kvpool settings, over defaults with which a hit does not depend on
    how busy the machine is. A node server that it starts is small."""
    patient = dict.fromkeys(("timeout", "lookup_timeout", "hold_timeout", "handover_timeout"), 30)
    local = {} if "config" in settings or "local" in settings else {"local": {"memory": "128MiB"}}
    settings = patient | {"decline_slow_hits": False} | local | settings
    return {"kv_connector": "KVPoolConnector", "kv_role": role, "kv_connector_extra_config": settings}


def _path(model):
    return str(checkpoint(model) if isinstance(model, str) and "/" not in model else model)


class Engine(Process):
    """vLLM's `LLM`. With `wait=False` it starts in the background, until `ready()`.

    `prepare` is called in the engine's process before the `LLM` is made.
    """

    def __init__(
        self, model="llama", *, env=None, netns=None, import_env=None, prepare=None, wait=True, **arguments
    ):
        arguments = DEFAULTS | {"model": _path(model), "disable_log_stats": False} | arguments
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (env or {})
        if arguments.get("async_scheduling"):
            env["TORCHCPU_ASYNC_SCHED"] = "1"
        super().__init__(env, netns, import_env)

        def start(child):
            if prepare:
                prepare()
            child.engine = Driver(arguments)
            child.idle = child.engine.step_if_busy

        self.submit(start)
        if wait:
            self.ready()

    def ready(self):
        try:
            self.result()
        except BaseException:
            self.kill()
            raise
        return self

    def generate(self, prompt, **options):
        """The `Output` for token ids, a text or one of vLLM's prompt dicts: 8 greedy tokens by default."""
        return self.generate_all([prompt], **options)[0]

    def generate_all(self, prompts, **options):
        """One batch, with the options of `enqueue`."""
        self.enqueue(prompts, **options)
        return self.finish()

    def enqueue(self, prompts, *, lora=None, kv_transfer_params=None, **sampling):
        """Adds requests, and takes no step until `finish`.

        `lora` holds the arguments of a `LoRARequest`, and `sampling` those of `SamplingParams`.
        """
        self.execute(lambda child: child.engine.enqueue(prompts, lora, kv_transfer_params, sampling))

    def finish(self):
        return self.execute(lambda child: child.engine.finish())

    def call(self, method, *arguments, **keywords):
        """Calls a method of the `LLM`."""
        return self.run(lambda llm: getattr(llm, method)(*arguments, **keywords))

    def run(self, function):
        """Returns `function(llm)`, run in the engine's process."""
        return self.execute(lambda child: function(child.engine.llm))

    def in_scheduler(self, function):
        """Returns `function(scheduler)`; the scheduler's side of the connector is `scheduler.connector`."""
        return self.execute(lambda child: function(child.engine.scheduler))

    def drain(self):
        """Waits until every save has ended."""
        self.execute(lambda child: child.engine.drain(timeout=120))

    def forget(self):
        """Waits for the saves and empties the engine's own prefix cache, so that a hit is the pool's.

        It also overwrites the pages, or a load that wrote nothing could find the right bytes left in them.
        """
        self.drain()
        wait_until(lambda: self.call("reset_prefix_cache"), "the engine to let go of its blocks")
        self.spoil_pages()

    def spoil_pages(self):
        self.call("collective_rpc", _spoil_pages)

    def free_blocks(self):
        return self.in_scheduler(
            lambda scheduler: scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        )

    def metric(self, name, **labels):
        """The sum of a counter or gauge, named without `_total`, over the series with these labels."""
        series = [metric for metric in self.call("get_metrics") if metric.name == name]
        return sum(metric.value for metric in series if labels.items() <= metric.labels.items())

    def close(self):
        """Waits for the saves, then shuts down in good order."""
        try:
            if self.alive:
                self.drain()
                self.run(lambda llm: llm.llm_engine.engine_core.shutdown())
        finally:
            self.kill()


def _spoil_pages(worker):
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        pages = getattr(layer, "kv_cache", ())
        for tensor in pages if isinstance(pages, list | tuple) else [pages]:
            tensor.fill_(3)


_reference_engines, _references = {}, {}


def reference(model, prompt, *, engine=None, **options):
    """The tokens that an engine with no connector and no prefix cache generates. `options` are those of
    `Engine.generate`, and `engine` holds those arguments of `LLM` that change the output."""
    kind, question = (_path(model), repr(engine)), pickle.dumps((prompt, options))
    if (kind, question) not in _references:
        if kind not in _reference_engines:
            _reference_engines[kind] = Engine(model, enable_prefix_caching=False, **engine or {})
            atexit.register(_reference_engines[kind].kill)
        _reference_engines[kind].resume()
        _references[kind, question] = _reference_engines[kind].generate(prompt, **options).tokens
        _reference_engines[kind].freeze()
    return _references[kind, question]


def check(output, pooled, prompt, model="llama", **options):
    """Asserts both the hit and the output."""
    found, expected = (output.pooled, output.tokens), (pooled, reference(model, prompt, **options))
    assert found == expected, f"(pooled, tokens) is {found}, and should be {expected}"


def saved(engine, prompt, **options):
    """Has an engine compute a prompt that the pool lacks, and forget it. Returns the prompt."""
    pooled = engine.generate(prompt, max_tokens=1, **options).pooled
    assert pooled == 0, f"The pool gave {pooled} tokens of a prompt that it should lack"
    engine.forget()
    return prompt


def wait_for_hit(engine, prompt, pooled):
    """For a pool that may drop a save or give up on a lookup at first. Every answer must be right."""

    def hit():
        engine.forget()
        output = engine.generate(prompt)
        check(output, output.pooled, prompt)
        return output.pooled == pooled

    wait_until(hit, "a hit")


class Server(Process):
    """`vllm serve MODEL FLAGS` at `url`, with its front end, engine core and workers in separate processes.

    A server in a network namespace needs a `host` that the test can reach.
    """

    def __init__(self, model, *flags, host="127.0.0.1", env=None, netns=None, import_env=None, wait=True):
        port = free_port()
        self.url = f"http://{host}:{port}"
        argv = ["vllm", "serve", _path(model), "--host", host, "--port", str(port)]
        for name, value in DEFAULTS.items():
            argv += [f"--{name}"] if value is True else [f"--{name}", json.dumps(value).strip('"')]
        argv += map(str, flags)
        super().__init__({"VLLM_SERVER_DEV_MODE": "1"} | (env or {}), netns, import_env)

        def serve(child):
            from vllm.entrypoints.cli.main import main

            sys.argv = argv
            main()

        self.submit(serve)
        if wait:
            self.ready()

    def ready(self):
        def healthy():
            if self._connection.poll() or not self.alive:
                self.result()
                raise EngineError("vllm serve has ended", self.log)
            try:
                return self.get("/health") is not None
            except OSError:
                return False

        try:
            wait_until(healthy, "vllm serve to start", PATIENCE)
        except BaseException:
            self.kill()
            raise
        return self

    def get(self, path):
        return self._request(path, None, {})

    def post(self, path, body=None, headers=None):
        headers = {"Content-Type": "application/json"} | (headers or {})
        reply = self._request(path, json.dumps(body or {}).encode(), headers)
        try:
            return json.loads(reply or "null")
        except ValueError:  # Some endpoints answer in plain text.
            return reply

    def _request(self, path, data, headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            urllib.request.Request(self.url + path, data, headers), timeout=PATIENCE
        ) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples on `/metrics` with this name and these labels."""
        lines = [
            line for line in self.get("/metrics").splitlines() if line.startswith(name)
        ]  # Parsing is slow.
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def generate(self, prompt, headers=None, **body):
        """One completion. Its hits are read from `/metrics`, so they are right for one request at a time."""

        def counts():
            sources = ("external_kv_transfer", "local_cache_hit")
            return [self.metric("vllm:prompt_tokens_by_source_total", source=source) for source in sources]

        before, finished = counts(), self.metric("vllm:request_success_total")
        greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        reply = self.post("/v1/completions", greedy | {"prompt": prompt} | body, headers)
        wait_until(lambda: self.metric("vllm:request_success_total") > finished, "the request to be counted")
        pooled, cached = (int(now - then) for now, then in zip(counts(), before, strict=True))
        choice = reply["choices"][0]
        return Output(
            choice["token_ids"],
            choice["text"],
            pooled,
            cached,
            choice["finish_reason"],
            kv_transfer_params=reply.get("kv_transfer_params"),
        )

    def forget(self):
        """Empties the engine's own prefix cache, which vLLM refuses while a save holds blocks."""
        wait_until(lambda: self.post("/reset_prefix_cache")["success"], "the engine to let go of its blocks")

    def close(self):
        """SIGTERM, as a service manager would send."""
        try:
            if self.alive:
                os.kill(self.pid, signal.SIGTERM)
                wait_until(lambda: self._connection.poll() or not self.alive, "vllm serve to end")
        finally:
            self.kill()
