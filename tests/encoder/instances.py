"""Engines with the encoder cache connector, which count what their encoder does."""

import time

from tests.encoder.models import model
from tests.support.harness import Engine, connector, reference, wait_until

PREFIX = "vllm:kvpool_encoder_"


def ec_connector(role, wait_timeout=60, resident_memory="64MiB", **settings):
    """An `ec_transfer_config`. A consumer waits long enough for a hit not to depend on the machine's load."""
    encoder = {"wait_timeout": wait_timeout, "resident_memory": resident_memory}
    extra = connector(encoder=encoder, **settings)["kv_connector_extra_config"]
    return {"ec_connector": "KVPoolECConnector", "ec_role": role, "ec_connector_extra_config": extra}


def _count_encodings(worker):
    network = worker.get_model()
    embed, worker.encoded = network.embed_multimodal, 0

    def counted(**inputs):
        outputs = embed(**inputs)
        worker.encoded += len(outputs)
        return outputs

    network.embed_multimodal = counted


class Instance(Engine):
    """It has no prefix cache by default, so that each request needs its encodings."""

    def __init__(self, config, kind="vision", seed=0, **arguments):
        self.model = model(kind, seed)
        arguments = {"enable_prefix_caching": False} | arguments
        super().__init__(self.model, ec_transfer_config=config, **arguments)
        self.call("collective_rpc", _count_encodings)

    def take_encoded(self):
        """How many items the first rank's encoder has run on since the last call."""

        def take(worker):
            count, worker.encoded = worker.encoded, 0
            return count

        return self.call("collective_rpc", take)[0]

    def count(self, name, **labels):
        return self.metric(PREFIX + name, **labels)

    def publish(self, *prompts):
        self.generate_all(list(prompts), max_tokens=1)
        self.drain()

    def expected(self, prompt):
        return reference(self.model, prompt, max_tokens=4)

    def check(self, prompt, *, encoded, like=None):
        """Asserts the output, which is that of `like` if given, and how many items were encoded here."""
        tokens = self.generate(prompt, max_tokens=4).tokens
        found, expected = (self.take_encoded(), tokens), (encoded, self.expected(like or prompt))
        assert found == expected, f"(encoded, tokens) is {found}, and should be {expected}"

    def reset(self):
        """Empties the engine's own encoder cache, and what the connector keeps resident."""
        self.run(lambda llm: llm.llm_engine.reset_encoder_cache())

    def step(self, count=1):
        self.run(lambda llm: [llm.llm_engine.step() for _ in range(count)] and None)

    def abort_first(self):
        self.run(_abort_first)

    def states(self):
        """Those of the transfers that have not ended."""
        return self.in_scheduler(
            lambda s: {each.state.value for each in s.ec_connector.scheduler.lifecycle.transfers.values()}
        )

    def look_up_until(self, condition):
        """Runs the lookups of enqueued requests, and no step, until `condition(states)`."""

        def look_up():
            self.in_scheduler(lambda s: s.ec_connector.scheduler._look_up(time.monotonic()))
            return condition(self.states())

        wait_until(look_up, "the lookups")

    def held_bytes(self):
        """By rank that runs the encoder."""
        return [size for size in self.call("collective_rpc", _held_bytes) if size is not None]


def _abort_first(llm):
    engine = llm.llm_engine
    engine.abort_request([next(iter(engine.output_processor.request_states))], internal=True)


def _held_bytes(worker):
    from vllm.distributed.ec_transfer import get_ec_transfer

    ours = get_ec_transfer().worker
    return ours and sum(held.tensor.nbytes for held in ours.prefetched.values() if held.tensor is not None)
