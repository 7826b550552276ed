# Prometheus alert rules. None of these faults fails a request: each one costs hits.
groups:
  - name: kvpool-engines
    rules:
      - alert: KVPoolStoreDown
        expr: max by (instance, model_name) (vllm:kvpool_breaker_open) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its pool, and recomputes every prompt."
          description: Run `kvpool doctor` beside the engine, with its settings.
      - alert: KVPoolNoHits
        expr: >-
          sum by (model_name) (rate(vllm:kvpool_missed_tokens_total[30m]))
          / (sum by (model_name) (rate(vllm:kvpool_lookup_tokens_total[30m])) > 100) > 0.99
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Over 99% of the tokens that {{ $labels.model_name }} looks up are missed."
          description: See the misses by reason. If they are `absent`, run `kvpool explain`.
      - alert: KVPoolMissesFromFaults
        expr: >-
          sum by (instance, model_name)
          (rate(vllm:kvpool_missed_tokens_total{reason=~"timeout|store_error|load_failed"}[5m]))
          / sum by (instance, model_name) (rate(vllm:kvpool_lookup_tokens_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} loses {{ $value | humanizePercentage }} of its lookups to faults."
          description: The store is slow, down, or evicts hits before they load. The engine's log has the cause.
      - alert: KVPoolWrongKV
        expr: rate(vllm:kvpool_audit_mismatches_total[15m]) > 0 and rate(vllm:kvpool_audited_tokens_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "An audit on {{ $labels.instance }} has found KV in the pool that differs from its own."
          description: Those chunks are removed. If no other engine reports this, suspect this one.
      - alert: KVPoolDroppedSaves
        expr: >-
          sum by (instance, model_name) (rate(vllm:kvpool_dropped_tokens_total[5m]))
          > 0.1 * sum by (instance, model_name) (rate(vllm:kvpool_saved_tokens_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops more than a tenth as many tokens as it saves."
          description: The store is full, down, or slower than the engine computes.
      - alert: KVPoolDamagedObjects
        expr: sum by (instance, model_name) (increase(vllm:kvpool_checksum_rejections_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has rejected damaged objects. None reached a request."
          description: Check the store's disks, memory and network.
      - alert: KVPoolSlowLookups
        expr: >-
          histogram_quantile(0.99,
          sum by (le, instance, model_name) (rate(vllm:kvpool_lookup_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Lookups add up to {{ $value | humanizeDuration }} to the first token on {{ $labels.instance }}."
          description: The store or its master is overloaded.
  - name: kvpool-nodes
    rules:
      - alert: KVPoolTierDown
        expr: kvpool_node_tier_healthy == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The node server {{ $labels.instance }} cannot use {{ $labels.tier }}."
          description: Its memory still serves hits. `kvpool status` there has the cause.
      - alert: KVPoolClusterHasNoStorage
        expr: max by (tier) (kvpool_node_tier_nodes) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No node lends memory to the {{ $labels.tier }} cluster, so machines share nothing."
          description: Run `kvpool serve --join` on the nodes, or start the storage nodes.
      - alert: KVPoolTierDropsWrites
        expr: rate(kvpool_node_tier_dropped_total[5m]) > 0.1 * rate(kvpool_node_tier_written_total[5m])
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tier }} does not keep up with the node server {{ $labels.instance }}."
          description: What is dropped leaves the pool when memory evicts it.
      - alert: KVPoolNoRoom
        expr: rate(kvpool_node_refused_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The node server {{ $labels.instance }} has no room for new objects."
          description: Its memory is pinned, on loan or under a quota. See `kvpool status`.
      - alert: KVPoolNodeRestarts
        expr: resets(kvpool_node_uptime_seconds[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The node server {{ $labels.instance }} keeps restarting."
          description: Check that its memory limit is above local.memory.
