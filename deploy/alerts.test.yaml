# The timing of the rules, and their edges. tests/scenarios/alerts has real incidents and large clusters.
rule_files: [chart/alerts.yaml]
tests:
  - name: ready but serving no pod, unless it has none, is off or is not ready
    interval: 1m
    input_series:
      - {series: 'reflex_ready{job="reflex", instance="bad"}', values: 1x60}
      - {series: 'reflex_ready{job="reflex", instance="serving"}', values: 1x60}
      - {series: 'reflex_ready{job="reflex", instance="empty"}', values: 1x60}
      - {series: 'reflex_ready{job="reflex", instance="off"}', values: 1x60}
      - {series: 'reflex_ready{job="reflex", instance="starting"}', values: 0x60}
      - {series: 'reflex_node_pods{job="reflex", instance="bad"}', values: 1x60}
      - {series: 'reflex_node_pods{job="reflex", instance="serving"}', values: 1x60}
      - {series: 'reflex_node_pods{job="reflex", instance="empty"}', values: 0x60}
      - {series: 'reflex_node_pods{job="reflex", instance="off"}', values: 1x60}
      - {series: 'reflex_node_pods{job="reflex", instance="starting"}', values: 1x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="bad", hook="tc"}', values: 0x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="serving", hook="tc"}', values: 1x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="empty", hook="tc"}', values: 0x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="off", hook="tc"}', values: 0x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="starting", hook="tc"}', values: 0x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="bad", hook="xdp"}', values: 1x60}
      - {series: 'reflex_mode{job="reflex", instance="bad", mode="off"}', values: 0x60}
      - {series: 'reflex_mode{job="reflex", instance="off", mode="off"}', values: 1x60}
    promql_expr_test:
      - expr: count by (instance, problem) (instance:reflex_problem:lasting)
        eval_time: 31m
        exp_samples:
          - {labels: '{instance="bad", problem="serves_no_pod"}', value: 1}
          - {labels: '{instance="starting", problem="not_ready"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 31m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexServesNoPod", severity="warning", problem="serves_no_pod"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexNotReady", severity="warning", problem="not_ready"}'
            value: 1
  - name: pods that are all hooked but denied, and an unsupported kernel
    interval: 1m
    input_series:
      - {series: 'reflex_ready{job="reflex", instance="bad"}', values: 1x60}
      - {series: 'reflex_ready{job="reflex", instance="good"}', values: 1x60}
      - {series: 'reflex_node_pods{job="reflex", instance="bad"}', values: 2x60}
      - {series: 'reflex_node_pods{job="reflex", instance="good"}', values: 2x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="bad", hook="tc"}', values: 2x60}
      - {series: 'reflex_hooked_interfaces{job="reflex", instance="good", hook="tc"}', values: 2x60}
      - {series: 'reflex_passed_pods{job="reflex", instance="bad", reason="check_failed"}', values: 2x60}
      - {series: 'reflex_passed_pods{job="reflex", instance="good", reason="check_failed"}', values: 1x60}
      - {series: 'reflex_unsupported{job="reflex", instance="old"}', values: 1x60}
      - {series: 'reflex_unsupported{job="reflex", instance="good"}', values: 0x60}
    promql_expr_test:
      - expr: count by (instance, problem) (instance:reflex_problem:lasting)
        eval_time: 31m
        exp_samples:
          - {labels: '{instance="bad", problem="serves_no_pod"}', value: 1}
          - {labels: '{instance="old", problem="unsupported"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 31m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexServesNoPod", severity="warning", problem="serves_no_pod"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexUnsupported", severity="warning", problem="unsupported"}'
            value: 1
  - name: a stale zone, but not a brief one, and a disputed zone
    interval: 1m
    input_series:
      - {series: 'reflex_zone_state{job="reflex", instance="bad", state="stale"}', values: 1x60}
      - {series: 'reflex_zone_state{job="reflex", instance="brief", state="stale"}', values: 0x27 1x3}
      - {series: 'reflex_zone_state{job="reflex", instance="good", state="live"}', values: 1x60}
      - {series: 'reflex_zone_disputed{job="reflex", instance="bad"}', values: 1x60}
      - {series: 'reflex_zone_disputed{job="reflex", instance="good"}', values: 0x60}
    promql_expr_test:
      - expr: count by (instance, problem) (instance:reflex_problem:lasting)
        eval_time: 31m
        exp_samples:
          - {labels: '{instance="bad", problem="zone_stale"}', value: 1}
          - {labels: '{instance="bad", problem="zone_disputed"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 31m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexZoneStale", severity="warning", problem="zone_stale"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexZoneDisputed", severity="warning", problem="zone_disputed"}'
            value: 1
  - name: a server that most find dead, but not one that a single node does
    interval: 1m
    input_series:
      - {series: 'reflex_backend_up{job="reflex", instance="a", pool="cluster", server="dead"}', values: 0x60}
      - {series: 'reflex_backend_up{job="reflex", instance="a", pool="cluster", server="live"}', values: 1x60}
      - {series: 'reflex_backend_up{job="reflex", instance="b", pool="cluster", server="dead"}', values: 0x60}
      - {series: 'reflex_backend_up{job="reflex", instance="b", pool="cluster", server="live"}', values: 1x60}
      - {series: 'reflex_backend_up{job="reflex", instance="c", pool="cluster", server="dead"}', values: 1x60}
      - {series: 'reflex_backend_up{job="reflex", instance="c", pool="cluster", server="live"}', values: 0x60}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 31m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexBackendDown", severity="warning", pool="cluster", server="dead"}'
            value: 1
  - name: an outage pages after three minutes, although stale replies hide it, and ends with it
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="stale"}', values: 0x9 60+60x9 600x10}
      - {series: 'reflex_outside_domains{job="reflex", instance="a", result="failed"}', values: 0x9 5x9 0x10}
      - {series: 'reflex_outside_domains{job="reflex", instance="a", result="answered"}', values: 5x9 0x9 5x10}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexOutsideNamesFailing", severity="critical", problem="outside_names_failing"}'
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []
  - name: a brief outage raises nothing
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="error"}', values: 0x9 600x20}
      - {series: 'reflex_outside_domains{job="reflex", instance="a", result="failed"}', values: 0x9 5x1 0x18}
      - {series: 'reflex_outside_domains{job="reflex", instance="a", result="answered"}', values: 5x9 0x1 5x18}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 16m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 21m
        exp_samples: []
  - name: NXDOMAIN does not dilute failures
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0+500x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="no_reply"}', values: 0+60x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="nxdomain"}', values: 0+60000x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexFailingQueries", severity="warning", problem="failing_queries"}'
            value: 1
  - name: hot replies count as successes
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0+6000x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="error"}', values: 0+60x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
  - name: a few slow queries
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0+500x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="answered"}', values: 0+500x30}
      - {series: 'reflex_miss_duration_seconds_count{job="reflex", instance="a"}', values: 0+500x30}
      - {series: 'reflex_miss_duration_seconds_bucket{job="reflex", instance="a", le="0.25"}', values: 0+300x30}
      - {series: 'reflex_miss_duration_seconds_bucket{job="reflex", instance="a", le="1.0"}', values: 0+460x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
  - name: over 5% take a second
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0+500x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="answered"}', values: 0+500x30}
      - {series: 'reflex_miss_duration_seconds_count{job="reflex", instance="a"}', values: 0+500x30}
      - {series: 'reflex_miss_duration_seconds_bucket{job="reflex", instance="a", le="0.25"}', values: 0+440x30}
      - {series: 'reflex_miss_duration_seconds_bucket{job="reflex", instance="a", le="1.0"}', values: 0+440x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexSlowQueries", severity="warning", problem="slow_queries"}'
            value: 1
  - name: over 25% take 250 ms
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0+500x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="answered"}', values: 0+500x30}
      - {series: 'reflex_miss_duration_seconds_count{job="reflex", instance="a"}', values: 0+500x30}
      - {series: 'reflex_miss_duration_seconds_bucket{job="reflex", instance="a", le="0.25"}', values: 0+200x30}
      - {series: 'reflex_miss_duration_seconds_bucket{job="reflex", instance="a", le="1.0"}', values: 0+500x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexSlowQueries", severity="warning", problem="slow_queries"}'
            value: 1
  - name: a dead upstream is only a warning while the ordinary path answers
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="a", verdict="answer", reason="hot"}', values: 0x30}
      - {series: 'reflex_resolver_results_total{job="reflex", instance="a", result="error"}', values: 0x30}
      - {series: 'reflex_pool_down{job="reflex", instance="a", pool="upstream"}', values: 1x30}
      - {series: 'reflex_pool_down{job="reflex", instance="a", pool="cluster"}', values: 0x30}
      - {series: 'reflex_resolver_replies_total{job="reflex", instance="a", source="handed_back"}', values: 0+600x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexNoBackend", severity="warning", pool="upstream"}'
            value: 1
  - name: a rollout, in which some agent is always starting
    interval: 1m
    input_series:
      - {series: 'reflex_ready{job="reflex", instance="a"}', values: 0x3 1x20}
      - {series: 'reflex_ready{job="reflex", instance="b"}', values: 1x3 0x3 1x20}
      - {series: 'reflex_ready{job="reflex", instance="c"}', values: 1x7 0x3 1x20}
      - {series: 'reflex_ready{job="reflex", instance="d"}', values: 1x11 0x3 1x20}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples: []
  - name: a changed outside answer is no difference, and one burst of drops is a gap in the log
    interval: 1m
    input_series:
      - {series: 'reflex_trial_answers_total{job="reflex", instance="a", result="differs_cached"}', values: 0+60x30}
      - {series: 'reflex_trial_answers_total{job="reflex", instance="a", result="differs"}', values: 0x30}
      - {series: 'reflex_query_log_entries_total{job="reflex", instance="a", result="dropped"}', values: 0x19 7x10}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 22m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexQueryLogDropping", severity="warning", problem="query_log_dropping"}'
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
  - name: a lasting bypass and a full map
    interval: 1m
    input_series:
      - {series: 'reflex_queries_total{job="reflex", instance="bad", reason="ring_full"}', values: 0+60x60}
      - {series: 'reflex_queries_total{job="reflex", instance="once", reason="lease_lapsed"}', values: 0x25 9x30}
      - {series: 'reflex_queries_total{job="reflex", instance="good", reason="miss"}', values: 0+60x60}
      - {series: 'reflex_map_entries{job="reflex", instance="bad", map="m"}', values: 75x60}
      - {series: 'reflex_map_capacity{job="reflex", instance="bad", map="m"}', values: 100x60}
      - {series: 'reflex_map_entries{job="reflex", instance="good", map="m"}', values: 30x60}
      - {series: 'reflex_map_capacity{job="reflex", instance="good", map="m"}', values: 100x60}
    promql_expr_test:
      - expr: count by (instance, problem) (instance:reflex_problem:lasting)
        eval_time: 31m
        exp_samples:
          - {labels: '{instance="bad", problem="agent_bypassed"}', value: 1}
          - {labels: '{instance="bad", problem="map_nearly_full"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 31m
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexAgentBypassed", severity="warning", problem="agent_bypassed"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", job="reflex", alertname="ReflexMapNearlyFull", severity="info", problem="map_nearly_full"}'
            value: 1
