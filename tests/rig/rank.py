"""One worker: its cache, its connector, and the order in which vLLM's model runner calls that."""

import copy
import pickle
from functools import partial

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from tests.devices import ascend_caches
from tests.rig.model import Pages
from tests.rig.setups import altered


class Stream:
    """The device's queue of work. This one runs it at once, as a CPU does."""

    def submit(self, work):
        work()

    def fence(self):
        """Marks the work submitted so far."""

    def wait(self, fence):
        """Returns when the work before the mark has ended."""


class Rank:
    def __init__(self, setup, planned, config, number, stream, model):
        self.number, self.stream, self._setup = number, stream, setup
        self.stage, within = divmod(number, setup.tp * setup.pcp)
        self.pcp_rank, self.tp_rank = divmod(within, setup.tp)
        self.config = altered(config, parallel_config=altered(config.parallel_config, rank=number))
        self.cache_config = copy.copy(planned.stage_caches[self.stage])
        self.layers = planned.stage_layers[self.stage]
        self.caches, views = self._allocate()
        self.pages = {layer.name: self._pages(layer, views) for layer in self.layers} if model else {}
        self._module = torch.nn.Module()
        self._module.weight = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.load_weights(setup.weights)
        self.drafter = copy.deepcopy(self._module) if any(x.config.is_draft for x in self.layers) else None
        self._context = create_forward_context(None, self.config)
        self.connector, self.runner = None, NO_OP_KV_CONNECTOR
        if config.kv_transfer_config:
            self._connect()

    def get_model(self):
        return self._module

    def get_draft_model(self):
        return self.drafter

    def load_weights(self, weights):
        self.weights = weights
        self._module.weight.fill_(weights)

    def execute(self, output, metadata, rows, shared):
        """Queues one step. Returns a call that waits for the step's output and gives it."""
        output, runner = copy.copy(output), self.runner
        output.kv_connector_metadata = pickle.loads(metadata)
        for pages in self.pages.values() if output.new_block_ids_to_zero else ():
            self.stream.submit(partial(pages.zero, output.new_block_ids_to_zero, self._setup.blocks))
        for pages in self.pages.values() if output.kv_cache_block_copies else ():
            self.stream.submit(partial(pages.copy, output.kv_cache_block_copies, self._setup.blocks))
        with override_forward_context(self._context):
            if not rows:
                return partial(_sent, runner.no_forward(output), None)
            drafters = [layer for layer in self.layers if layer.config.is_draft]
            runner.pre_forward(output)
            self._forward([layer for layer in self.layers if not layer.config.is_draft], rows, shared)
            runner.finish_forward()
            sampled = self.stream.fence()
            result = ModelRunnerOutput([])
            result.kv_connector_output = runner.post_forward(output.finished_req_ids, bool(drafters))
            take = runner.transfer_results_taker()
            if drafters:
                self._forward(drafters, rows, shared)
                runner.finalize_step()

        def collect():
            self.stream.wait(sampled)
            return _sent(result, take)

        return collect

    def _forward(self, layers, rows, shared):
        connector, lookahead = self.connector, self.config.num_hash_lookahead_tokens
        for layer in layers:
            if connector and layer.hooked:
                connector.wait_for_layer_load(layer.name)
            if self.pages:
                self.stream.submit(self.pages[layer.name].work(rows, self.weights, lookahead, shared))
            if connector and layer.hooked:
                connector.save_kv_layer(layer.name, self.caches[layer.name], None)

    def _connect(self):
        self.connector = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, self.cache_config
        )
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        try:
            self.runner = ActiveKVConnector(self.config, self.caches)
        finally:
            kv_transfer_state._KV_CONNECTOR_AGENT = None
        self.connector.on_kv_cache_ready()

    def _allocate(self):
        """What the connector is given for each layer, and the same by block, head and token."""
        setup, groups = self._setup, self.cache_config.kv_cache_groups
        if setup.ascend:
            caches = {name: self._tuple(spec) for g in groups for name, spec in g.kv_cache_specs.items()}
            order = "NHD" if setup.family == "mla" else setup.ascend
            return caches, {name: ascend_caches.by_head(kv, order) for name, kv in caches.items()}
        states = {layer.name for layer in self.layers if layer.is_state}
        kernel = [None if states.intersection(g.layer_names) else setup.kernel_block for g in groups]
        caches = allocate_kv_cache(
            self.cache_config, torch.device("cpu"), KVCacheLayout[setup.layout], kernel
        )
        caches |= {layer.name: caches[layer.shares] for layer in self.layers if layer.shares}
        return caches, {name: [view] for name, view in caches.items()}

    def _tuple(self, spec):
        setup = self._setup
        tokens = setup.kernel_block or spec.block_size
        shape = {"tokens": tokens, "pages": spec.block_size // tokens, "dtype": spec.dtype}
        if setup.family == "mla":
            return ascend_caches.mla(setup.blocks, latent=setup.head_size, rope=setup.head_size, **shape)
        return ascend_caches.gqa(
            setup.blocks, order=setup.ascend, heads=spec.num_kv_heads, dim=spec.head_size, **shape
        )

    def _pages(self, layer, views):
        setup, name = self._setup, layer.shares or layer.name
        [(group, spec)] = [
            (number, group.kv_cache_specs[name])
            for number, group in enumerate(self.cache_config.kv_cache_groups)
            if name in group.kv_cache_specs
        ]
        first = self.tp_rank * layer.heads // setup.tp
        heads = range(first, first + max(1, layer.heads // setup.tp))
        token_rank = self.pcp_rank if setup.pcp > 1 else self.tp_rank
        return Pages(layer, spec, group, views[name], heads, (token_rank % setup.dcp, setup.dcp))


def _sent(result, take):
    """The output as the engine's process receives it."""
    if take:
        take(result)
    return ModelRunnerOutput([], kv_connector_output=pickle.loads(pickle.dumps(result.kv_connector_output)))
