# The Python names of kvpool 0.1.0, by module. A default of `...` stands for any value.
# Add what a later release adds. Remove and change nothing.

kvpool:
  - Pool(config=None, *, device="cpu", guest=False)
  - Pool.register(layers, *, model)
  - Pool.lookup(tokens)
  - Pool.save(tokens, blocks)
  - Pool.load(tokens, blocks)
  - Pool.remove(tokens)
  - Pool.close()
  - Pool.__enter__()
  - Pool.__exit__

kvpool.errors:
  - KVPoolError
  - ConfigError
  - UnsupportedError
  - StoreError

kvpool.config:
  - Count
  - Name
  - Seconds
  - Section
  - Section.parse(given, path="")
  - Settings
  - Settings.of(given)
  - Settings.given
  - Settings.section(store)
  - Settings.shown()
  - Size
  - format_size(size)
  - load_settings(path=None, inline=None)
  - parse_size(value)

kvpool.backend:
  - Read
  - Read.FILLED
  - Read.ABSENT
  - Read.WRONG_LENGTH
  - Read.FAILED
  - Backend(client)
  - Backend.Settings
  - Backend.batch_bytes
  - Backend.concurrency
  - Backend.check(settings)
  - Backend.open(client)
  - Backend.exists(keys)
  - Backend.put(keys, buffers)
  - Backend.get(keys, buffers)
  - Backend.remove(keys)
  - Backend.clear(namespace)
  - Backend.register(memory, descriptor)
  - Backend.connect()
  - Backend.disconnect()
  - Backend.close()
  - Backend.info()
  - Backend.status()
  - Backend.take_removed()
  - prefix_of(namespace)
  - name_of(key)
  - hide_secrets(url)
  - Url
  - PathText

kvpool.store:
  - MISSING = -1
  - PRESENT = -2
  - Arena(memory)
  - Arena.on_close(callback)
  - Arena.close()
  - Loan(keys, arena, offsets)
  - Loan.complete
  - Loan.view(index)
  - Role
  - Role.LOOKUP
  - Role.WORKER
  - Role.TOOL
  - Client(settings, role=..., stats=..., hold_bytes=0, device="cpu", ranks=1, replicas=1, start_server=True)
  - StoreInfo(description, capacity=None, place=None, warnings=())
  - Store
  - Store.Settings
  - Store.check(settings)
  - Store.open(client)
  - Store.exists(keys)
  - Store.reserve(keys)
  - Store.commit(loan)
  - Store.acquire(keys)
  - Store.release(loan)
  - Store.remove(keys)
  - Store.clear(namespace)
  - Store.info()
  - Store.close()
  - Store.status()
  - Store.arena()
  - Store.take_removed()
  - DirectStore
  - DirectStore.register(spans)
  - DirectStore.put_pages(keys, addresses, sizes)
  - DirectStore.get_pages(keys, addresses, sizes)
  - open_store(client, name=None)

kvpool.keys:
  - FORMAT_VERSION = 1
  - NAMESPACE_BYTES = 12
  - CHUNK_BYTES = 20
  - PARENT_BYTES = 8
  - KEY_BYTES = 48
  - MAX_OBJECT_BYTES = 4294967295
  - NAMESPACE = slice(0, 12)
  - CHUNK = slice(12, 32)
  - PARENT = slice(32, 40)
  - STEM = slice(0, 40)
  - NO_PARENT = bytes(8)
  - Key
  - Stem
  - Part
  - make_stem(namespace, chunk, parent=...)
  - make_stems(namespace, chunks, parent=...)
  - make_part(size, *, stage=0, section=0, shard=0)
  - split_keys(joined)
  - size_of(key)

kvpool.device:
  - Copy(section, blocks, arena, offsets, layers)
  - Device(sections)
  - Device.fence()
  - Device.gather(copy, after=None)
  - Device.scatter(copy, after=None)
  - Device.wait(fence)
  - Device.attach(arena)
  - Device.close()

kvpool.accelerator:
  - AcceleratorDevice(sections, module=None)
  - AcceleratorDevice.slot_bytes
  - AcceleratorDevice.slots_per_direction
  - AcceleratorDevice.stream_priority
  - AcceleratorDevice.piece_bytes
  - AcceleratorDevice.direct_bytes
  - AcceleratorDevice.repacker
  - AcceleratorDevice.batched
  - AcceleratorDevice.pin(memory)
  - AcceleratorDevice.unpin(memory)
  - AcceleratorDevice.copy_batch(slot, targets, sources, sizes, to_device)
  - AcceleratorDevice.enter_thread()
  - Repacker(section)
  - Repacker.stretch
  - Repacker.warm_up(slot)
  - Repacker.prepare(slot, wave, to_cache)
  - Slot(module, device, size, table_words, priority)
  - Slot.upload(words)
  - Slot.drain()
  - Wave(section, layers, block, shard, column, staged, host, whole)
  - alignment(section, region)

kvpool.layout:
  - SKIP = -1
  - Region(view, offset, pitch)
  - Layer(name, regions)
  - Layer.shards
  - Layer.block_bytes
  - Section(layers, blocks_per_object)
  - Section.shards
  - Section.num_blocks
  - Section.device
  - Section.layer_offsets
  - Section.object_bytes
  - Section.pieces(blocks)
  - allocations(sections)
  - canonical_layer(name, tensors, num_blocks)
  - opaque_layer(name, tensors, num_blocks)

kvpool.testing:
  - StoreConformance
  - eventually(condition, timeout=60)
  - load(store, keys)
  - make_keys(count, size=4096, namespace=None, shards=1)
  - payload_of(key)
  - save(store, keys)

kvpool.connector:
  - register()
