# docs/monitoring.md says more about each alert. `max by` keeps one copy of a replica's series,
# which every scraped ingress reports. Each model is judged alone, and named in the summary.
groups:
  - name: warmslot
    rules:
      - alert: WarmslotSingleTokenSaves
        # Not a rate, which would miss saves made before the first scrape.
        expr: |
          max by (job, model, replica, tier) (warmslot_kv_single_token_saves_total) > 0
            or max by (job, model, replica, tier) (warmslot_kv_short_saves_total) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            A replica saved a single token's KV, or less than a chunk.
          description: If chunk_size is 1, raise it. Otherwise report a bug. A restart clears this.

      - alert: WarmslotEvictionThrash
        expr: |
          sum by (job, model) (max by (job, model, replica) (rate(warmslot_missed_tokens_total{cause="evicted"}[10m])))
            / sum by (job, model) (max by (job, model, replica, source) (rate(warmslot_prompt_tokens_total[10m])))
            > 0.2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            Over 20% of prompt tokens are computed because they were evicted.
          description: Read "Hit rate with more cache", then raise ram_cache or disk_cache.

      - alert: WarmslotStaleIndex
        expr: |
          sum by (job, model) (max by (job, model, replica) (rate(warmslot_missed_tokens_total{cause="stale"}[10m])))
            / sum by (job, model) (max by (job, model, replica, source) (rate(warmslot_prompt_tokens_total[10m])))
            > 0.02
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            Over 2% of prompt tokens were predicted to hit, and were gone.
          description: Blocks are evicted while requests queue. Add cache, or replicas.

      - alert: WarmslotRewrittenPrefixes
        expr: |
          sum by (job, model, part) (max by (job, model, replica, part) (rate(warmslot_rewritten_tokens_total[10m])))
            / on (job, model) group_left
            sum by (job, model) (max by (job, model, replica, source) (rate(warmslot_prompt_tokens_total[10m])))
            > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            Over 10% of prompt tokens are computed because a conversation's history changed.
          description: >-
            GET /rewrites names the clients. For system, move what varies into the last message.
            For tools, set sort_tools or keep the list fixed. For messages, only append, and
            compact rarely. For template, keep prefill_ahead on.

      - alert: WarmslotUnevenLoad
        # The 8 keeps a few requests on a quiet deployment from counting.
        expr: |
          max by (job, model) (avg_over_time(warmslot_requests_running[5m]) + avg_over_time(warmslot_requests_waiting[5m]))
            > 8 + 2 * min by (job, model) (avg_over_time(warmslot_requests_running[5m]) + avg_over_time(warmslot_requests_waiting[5m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            One replica holds over twice the requests of another.
          description: Look for a slow device, and ask POST /route why requests go there.

      - alert: WarmslotLoadFailures
        # One failure leaves the window before `for` has passed.
        expr: max by (job, model, replica, tier) (rate(warmslot_kv_load_failures_total[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            Loads from a tier keep failing, so their tokens are computed.
          description: Check the folder for disk, and the network between replicas for peer.

      - alert: WarmslotReplicaDown
        expr: |
          max by (job, model) (warmslot_replicas{state="wanted"} - ignoring (state) warmslot_replicas{state="ready"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            Fewer replicas are ready than are wanted.
          description: Run `serve status` for the cause, and check that Ray has a free device.

      - alert: WarmslotReplicaNotAnswering
        expr: min by (job, model, replica) (warmslot_replica_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels.model }}{{ . }}: {{ end -}}
            A replica does not answer scrapes.
          description: Check its machine's CPU, memory and network, and read its log.

      - alert: WarmslotUnreachable
        expr: max by (job) (up{job=~"warmslot.*"}) == 0 or absent(up{job=~"warmslot.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot scrape warmslot, so no other alert can fire.
          description: Check GET /health, and the target's error in Prometheus.
