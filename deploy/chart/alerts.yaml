# docs/alerts.md has a runbook for each alert, and the reasons for its thresholds.
#
# The first rules record which nodes have which problem. Each alert then counts those nodes, so one
# cause is one alert in a cluster of any size. Rules run in order, so they are all in one group.
groups:
  - name: reflex
    rules:
      # Queries a second that needed a server or a cache. The zone's answers and NXDOMAIN are left
      # out, because the search list makes so many of them that they would hide any failure.
      - record: instance:reflex_forwarded_queries:rate
        expr: |
          sum by (job, instance) (rate(reflex_resolver_results_total{result!="nxdomain"}[5m]))
            + sum by (job, instance) (rate(reflex_queries_total{reason="hot"}[5m]))
      # A stale reply counts, because it stands in for a lookup that has failed.
      - record: instance:reflex_failed_queries:rate
        expr: sum by (job, instance) (rate(reflex_resolver_results_total{result=~"error|no_reply|stale"}[5m]))

      # The problems that clients suffer. The value is the queries a second that are hurt. Each gives
      # way to one that is nearer to the cause, such as a pool whose servers are all down.
      - record: instance:reflex_problem:active
        labels: {problem: dead_path}
        expr: |
          instance:reflex_failed_queries:rate
            + sum by (job, instance) (rate(reflex_resolver_replies_total{source="handed_back"}[5m]))
            + sum by (job, instance) (rate(reflex_queries_total{verdict=~"pass|steer", reason!~"not_served|from_agent|source|malformed"}[5m]))
            > 0
            and on (job, instance) reflex_pool_down{pool="cluster"} == 1
      - record: instance:reflex_problem:active
        labels: {problem: outside_names_failing}
        expr: |
          instance:reflex_failed_queries:rate > 0
            and on (job, instance) (
              reflex_outside_domains{result="failed"} >= 3 > ignoring (result) reflex_outside_domains{result="answered"}
                or reflex_pool_down{pool="upstream"} == 1
            )
            unless on (job, instance) instance:reflex_problem:active{problem="dead_path"}
      # An outage is one of those two problems on over a quarter of the nodes that would show it.
      # The value is the number of nodes.
      - record: job:reflex_outage:nodes
        expr: |
          count by (job, problem) (instance:reflex_problem:active{problem="dead_path"})
            > on (job) group_left () 0.25 * count by (job) (
              sum by (job, instance) (rate(reflex_resolver_attempts_total{kind!="audit"}[5m])) > 0
                or on (job, instance) instance:reflex_problem:active{problem="dead_path"}
            )
            and sum by (job, problem) (instance:reflex_problem:active) > 0.1
          or
          count by (job, problem) (instance:reflex_problem:active{problem="outside_names_failing"})
            > on (job) group_left () 0.25 * count by (job) (
              reflex_outside_domains{result="answered"} > 0
                or on (job, instance) instance:reflex_problem:active{problem="outside_names_failing"}
            )
            and sum by (job, problem) (instance:reflex_problem:active) > 0.1
      - record: instance:reflex_problem:active
        labels: {problem: failing_queries}
        expr: |
          (
            instance:reflex_failed_queries:rate > 0.05 * instance:reflex_forwarded_queries:rate
              unless on (job, instance) reflex_pool_down == 1
            or
            sum by (job, instance) (instance:reflex_problem:active{problem="outside_names_failing"})
              unless on (job, instance) reflex_pool_down{pool="upstream"} == 1
          )
            unless on (job) job:reflex_outage:nodes
      - record: instance:reflex_problem:active
        labels: {problem: slow_queries}
        expr: |
          (
            sum by (job, instance) (rate(reflex_miss_duration_seconds_count[5m]))
              - sum by (job, instance) (rate(reflex_miss_duration_seconds_bucket{le="0.25"}[5m]))
              > 0.25 * instance:reflex_forwarded_queries:rate
            or
            sum by (job, instance) (rate(reflex_miss_duration_seconds_count[5m]))
              - sum by (job, instance) (rate(reflex_miss_duration_seconds_bucket{le=~"1|1.0"}[5m]))
              > 0.05 * instance:reflex_forwarded_queries:rate
          )
            unless on (job, instance) instance:reflex_problem:active{problem=~"dead_path|failing_queries"}
            unless on (job, instance) reflex_pool_down == 1
            unless on (job) job:reflex_outage:nodes

      # The problems of the agent itself.
      - record: instance:reflex_problem:active
        labels: {problem: agent_bypassed}
        expr: sum by (job, instance) (rate(reflex_queries_total{reason=~"lease_lapsed|ring_full|punt_budget"}[5m])) > 0
      - record: instance:reflex_problem:active
        labels: {problem: serves_no_pod}
        expr: |
          max by (job, instance) (reflex_ready) == 1
            and on (job, instance) reflex_node_pods > 0
            and on (job, instance) (
              reflex_hooked_interfaces{hook="tc"} == 0
                or sum by (job, instance) (reflex_passed_pods) >= max by (job, instance) (reflex_node_pods)
            )
            unless on (job, instance) reflex_mode{mode="off"} == 1
      - record: instance:reflex_problem:active
        labels: {problem: unsupported}
        expr: count by (job, instance) (reflex_unsupported == 1)
      - record: instance:reflex_problem:active
        labels: {problem: not_ready}
        expr: count by (job, instance) (reflex_ready == 0)
      - record: instance:reflex_problem:active
        labels: {problem: zone_stale}
        expr: count by (job, instance) (reflex_zone_state{state="stale"} == 1 unless on (job, instance) reflex_ready == 0)
      - record: instance:reflex_problem:active
        labels: {problem: zone_disputed}
        expr: count by (job, instance) (reflex_zone_disputed == 1)
      - record: instance:reflex_problem:active
        labels: {problem: map_nearly_full}
        expr: max by (job, instance) (reflex_map_entries / reflex_map_capacity) > 0.7
      - record: instance:reflex_problem:active
        labels: {problem: trial_differs}
        expr: sum by (job, instance) (rate(reflex_trial_answers_total{result="differs"}[5m])) > 0
      - record: instance:reflex_problem:active
        labels: {problem: query_log_dropping}
        expr: sum by (job, instance) (rate(reflex_query_log_entries_total{result="dropped"}[5m])) > 0

      # In a large cluster some node always has a passing problem, as during a rollout. So a warning
      # counts only the nodes that also had theirs a while ago.
      - record: instance:reflex_problem:lasting
        expr: instance:reflex_problem:active and instance:reflex_problem:active offset 5m

      - alert: ReflexOutsideNamesFailing
        expr: job:reflex_outage:nodes{problem="outside_names_failing"}
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Most outside names fail, or get only stale replies, on {{ $value }} node(s).
          description: Check the servers that outside names are forwarded to. `kubectl reflex status` shows each node's failures, and `kubectl reflex trace --node NODE --rcode SERVFAIL` the names.
          nodes: &worst_nodes >-
            {{ range $at, $node := printf "sort_desc(topk(5, instance:reflex_problem:active{job=%q, problem=%q}))" $labels.job $labels.problem | query }}{{ if $at }}, {{ end }}{{ $node.Labels.instance }}{{ end }}
          runbook: docs/alerts.md#reflexoutsidenamesfailing
      - alert: ReflexClusterDnsUnreachable
        expr: job:reflex_outage:nodes{problem="dead_path"}
        for: 2m
        labels: {severity: critical}
        annotations: &cluster_dns_unreachable
          summary: Cluster DNS does not answer {{ $value }} node(s), whose queries are still sent to it.
          description: Check the pods of cluster DNS, and the network between them and these nodes. `kubectl reflex doctor --node NODE` tests both.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexclusterdnsunreachable
      - alert: ReflexClusterDnsUnreachable
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="dead_path"}) unless job:reflex_outage:nodes
        for: 2m
        labels: {severity: warning}
        annotations: *cluster_dns_unreachable
      - alert: ReflexFailingQueries
        expr: |
          count by (job, problem) (instance:reflex_problem:lasting{problem="failing_queries"})
            and sum by (job, problem) (instance:reflex_problem:lasting) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of forwarded queries fail, or get only stale replies, on {{ $value }} node(s).
          description: Run `kubectl reflex top --node NODE` to see which names fail.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexfailingqueries
      - alert: ReflexSlowQueries
        expr: |
          count by (job, problem) (instance:reflex_problem:lasting{problem="slow_queries"})
            and sum by (job, problem) (instance:reflex_problem:lasting) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Forwarded queries are slow on {{ $value }} node(s).
          description: Run `kubectl reflex top --node NODE` to see which names and servers are slow.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexslowqueries
      - alert: ReflexNoBackend
        expr: |
          count by (job, pool) (
            reflex_pool_down == 1 and reflex_pool_down offset 2m == 1
              unless reflex_pool_down{pool="cluster"} * on (job, instance) group_left () instance:reflex_problem:active{problem="dead_path"}
              unless reflex_pool_down{pool="cluster"} * on (job) group_left () job:reflex_outage:nodes{problem="dead_path"}
              unless reflex_pool_down{pool="upstream"} * on (job) group_left () job:reflex_outage:nodes{problem="outside_names_failing"}
          )
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: No server of the pool {{ $labels.pool }} answers {{ $value }} node(s).
          description: Check those servers, and the network between them and these nodes. `kubectl reflex status` shows what each node finds.
          nodes: >-
            {{ range $at, $node := printf "topk(5, reflex_pool_down{job=%q, pool=%q} == 1)" $labels.job $labels.pool | query }}{{ if $at }}, {{ end }}{{ $node.Labels.instance }}{{ end }}
          runbook: docs/alerts.md#reflexnobackend
      # A node that has no healthy server to turn to has one of the problems above instead.
      - alert: ReflexBackendDown
        expr: |
          count by (job, pool, server) (
            reflex_backend_up == 0
              and on (job, instance, pool) reflex_backend_up == 1
              unless on (job, instance) instance:reflex_problem:active{problem=~"outside_names_failing|slow_queries"}
          )
            > 0.5 * count by (job, pool, server) (reflex_backend_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server {{ $labels.server }} is slow or down for {{ $value }} node(s), which bypass it.
          description: Clients that Reflex does not serve still reach it, so repair or remove it. `kubectl reflex status` shows what each node finds.
          runbook: docs/alerts.md#reflexbackenddown
      - alert: ReflexAgentBypassed
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="agent_bypassed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Queries bypass the agent on {{ $value }} node(s), because it is starved or flooded.
          description: Check the agent's CPU, and look for a flood with `kubectl reflex top --node NODE`.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexagentbypassed
      - alert: ReflexServesNoPod
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="serves_no_pod"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent is ready but serves no pod on {{ $value }} node(s).
          description: Run `kubectl reflex doctor --node NODE`, which gives each pod's reason.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexservesnopod
      - alert: ReflexUnsupported
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="unsupported"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The kernel refuses Reflex on {{ $value }} node(s), where it serves nothing.
          description: Run `kubectl reflex status`, which says why.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexunsupported
      - alert: ReflexNotReady
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="not_ready"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent has not read the cluster on {{ $value }} node(s).
          description: Run `kubectl reflex doctor --node NODE`, which tests its access to the API server.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexnotready
      - alert: ReflexZoneStale
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="zone_stale"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The agent reaches no API server on {{ $value }} node(s), and asks cluster DNS instead.
          description: Check the control plane. Once it answers, run `kubectl reflex doctor --node NODE`.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexzonestale
      - alert: ReflexZoneDisputed
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="zone_disputed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Cluster DNS disagrees with the agent's zone on {{ $value }} node(s).
          description: The agent's log has the name. `kubectl reflex explain NAME --node NODE` shows both answers.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexzonedisputed
      - alert: ReflexTrialDiffers
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="trial_differs"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Reflex would give other answers than clients get on {{ $value }} observing node(s).
          description: Do not switch these nodes to serve yet. `kubectl reflex status` shows what the trial has found.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflextrialdiffers
      # Even one burst leaves a gap in the log, so this does not wait for the problem to last.
      - alert: ReflexQueryLogDropping
        expr: count by (job, problem) (instance:reflex_problem:active{problem="query_log_dropping"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The query log drops entries on {{ $value }} node(s).
          description: Check the collector or the disk that it writes to. `kubectl reflex status` shows each node's rate of queries.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexquerylogdropping
      - alert: ReflexMapNearlyFull
        expr: count by (job, problem) (instance:reflex_problem:lasting{problem="map_nearly_full"})
        for: 10m
        labels: {severity: info}
        annotations:
          summary: A map in the kernel is over 70% full on {{ $value }} node(s).
          description: Raise max-records and the memory limit. `kubectl reflex status --node NODE --json` shows the fill of each map.
          nodes: *worst_nodes
          runbook: docs/alerts.md#reflexmapnearlyfull
