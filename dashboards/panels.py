"""What the dashboard shows, row by row."""

from dataclasses import dataclass

from dashboards.queries import Metric


@dataclass(frozen=True)
class Number:
    title: str
    unit: str
    reading: str
    query: str
    red_from: float | None = None


@dataclass(frozen=True)
class Graph:
    title: str
    unit: str
    reading: str
    queries: dict[str, str]  # By legend.
    stacked: bool = False


def _percentiles(histogram: Metric) -> dict[str, str]:
    """A percentile of a small and a large model together would describe neither."""
    return {f"{{{{model}}}} p{n}": histogram.quantile(n / 100, "model") for n in (50, 95, 99)}


def _by_tier(name: str) -> Metric:
    return Metric(name, ("tier",))


def _share_in_model(part: Metric, by: str, whole: Metric) -> str:
    return f"{part.rate(f'model, {by}')} / on (model) group_left {whole.rate('model')}"


_TOKENS, _BLOCKS = "suffix: tokens/s", "suffix: blocks/s"
_CHUNKS = "suffix: chunks/s"
_EACH = "model, replica"
_HIT = 'source!="computed"'
_FAILED, _REFUSED = 'status=~"5.."', 'status=~"4..|503", status!="499"'
_prompt = Metric("prompt_tokens_total", ("source",))
_missed = Metric("missed_tokens_total", ("cause",))
_rewritten = Metric("rewritten_tokens_total", ("part",))
_requests = Metric("requests_total", ("route", "status"), "ingress")
_replicas = Metric("replicas", ("state",), "ingress")
_wanted, _ready = _replicas.series('state="wanted"'), _replicas.series('state="ready"')
_first_token = Metric("time_to_first_token_seconds", process="ingress")
_would_miss = Metric("capacity_missed_tokens_total", ("scale",))

_OVERVIEW: list[Number | Graph] = [
    Number(
        "Replicas missing",
        "none",
        "Replicas that are wanted and that some ingress cannot route to. It should be 0.",
        f"sum(max by (model) ({_wanted} - ignoring (state) {_ready}))",
        red_from=1,
    ),
    Number(
        "Server errors",
        "percentunit",
        "The share of requests in the time range that ended with a 5xx, for the worst model.",
        f"max({_requests.increase('model', _FAILED)} / {_requests.increase('model')})",
        red_from=0.01,
    ),
    Number(
        "Hit rate",
        "percentunit",
        "The share of prompt tokens in the time range that were not computed. Higher is better.",
        f"{_prompt.increase(where=_HIT)} / {_prompt.increase()}",
    ),
    Number(
        "Single-token saves",
        "none",
        "Writes of one token since the replicas started. Above 0, chunk_size is 1 or saving broke.",
        _by_tier("kv_single_token_saves_total").now(),
        red_from=1,
    ),
    Number(
        "Short saves",
        "none",
        "Writes of less than a chunk since the replicas started. Above 0, saving is broken.",
        _by_tier("kv_short_saves_total").now(),
        red_from=1,
    ),
    Number(
        "Refused requests",
        "none",
        "Refused in the time range, whatever model is chosen. The request log has each reason.",
        Metric("refused_requests_total", ("reason",), "ingress", has_model=False).increase(),
    ),
    Graph(
        "Hit rate by source",
        "percentunit",
        "Where prompt tokens' KV came from. The stack's top is the hit rate; the rest is computed.",
        {"{{source}}": f"{_prompt.rate('source', _HIT)} / scalar({_prompt.rate()})"},
        stacked=True,
    ),
    Graph(
        "Misses by cause",
        "percentunit",
        "Computed tokens as a share of prompt tokens. new: the workload. evicted: add cache. "
        "rewritten: a client or the template changed a conversation's history. "
        "misrouted: load forced a move, so add replicas. stale: gone while the request queued. "
        "load_failed, bypassed: a failing or slow tier. partial: the prompt's last block.",
        {"{{cause}}": f"{_missed.rate('cause')} / scalar({_prompt.rate()})"},
        stacked=True,
    ),
    Graph(
        "Time to first token",
        "s",
        "From arrival, on all replicas. If it rises while the hit rate holds, look at the queues.",
        _percentiles(_first_token),
    ),
    Graph(
        "Evictions",
        _BLOCKS,
        "Blocks dropped to make room. Harmless unless misses with the cause evicted rise too.",
        {"{{tier}}": _by_tier("kv_evictions_total").rate("tier")},
    ),
]

_TIERS: list[Number | Graph] = [
    Graph(
        "Hit rate with more cache",
        "percentunit",
        "Estimated for multiples of the largest tier. If the lines coincide, size is no limit.",
        {"{{model}} {{scale}}x": f"1 - {_share_in_model(_would_miss, 'scale', _prompt)}"},
    ),
    Graph(
        "Age at eviction",
        "s",
        "The median time that evicted blocks had gone unused. A longer pause loses that tier.",
        {"{{model}} {{tier}}": _by_tier("kv_eviction_age_seconds").quantile(0.5, "model, tier")},
    ),
    Graph(
        "Device blocks",
        "short",
        "Cached blocks give way to requests. When in_use fills the stack, preemptions follow.",
        {"{{state}}": Metric("kv_blocks", ("state",)).now("state")},
        stacked=True,
    ),
    Graph(
        "Tier size",
        "bytes",
        "A full tier levels off at its limit. A shared folder is split evenly among its replicas.",
        {"{{tier}}": _by_tier("kv_tier_bytes").now("tier")},
    ),
    Graph(
        "Saves",
        _CHUNKS,
        "Chunks written, and those evicted unread. If the two match, the tier gives nothing back.",
        {
            "{{tier}} saved": _by_tier("kv_saves_total").rate("tier"),
            "{{tier}} evicted unread": _by_tier("kv_unread_evictions_total").rate("tier"),
        },
    ),
    Graph(
        "Tokens in a save",
        "suffix: tokens",
        "The mean size of a write. It should equal chunk_size.",
        {"{{model}} {{tier}}": _by_tier("kv_save_tokens").mean("model, tier")},
    ),
    Graph(
        "Failed loads",
        _CHUNKS,
        "Chunks that were damaged, gone or late, and so were computed. It should stay at 0.",
        {"{{tier}}": _by_tier("kv_load_failures_total").rate("tier")},
    ),
    Graph(
        "Dropped saves",
        _CHUNKS,
        "Above 0, a tier cannot keep up with writes or its folder is failing.",
        {"{{tier}}": _by_tier("kv_dropped_saves_total").rate("tier")},
    ),
]

_ROUTING: list[Number | Graph] = [
    Graph(
        "Slot choices",
        "reqps",
        "continued and similar reuse a slot. Much lru means more conversations than slots.",
        {"{{reason}}": Metric("slot_selections_total", ("reason",)).rate("reason")},
        stacked=True,
    ),
    Graph(
        "Hit rate by model",
        "percentunit",
        "The first screen weighs models by their tokens, so a busy one hides the others there.",
        {"{{model}}": f"{_prompt.rate('model', _HIT)} / {_prompt.rate('model')}"},
    ),
    Graph(
        "Hit rate by replica",
        "percentunit",
        "One line far below its model's others is a new replica, or one that takes the overflow.",
        {"{{model}} {{replica}}": f"{_prompt.rate(_EACH, _HIT)} / {_prompt.rate(_EACH)}"},
    ),
    Graph(
        "Requests held",
        "short",
        "Cold requests that wait so that warm conversations keep their cache. If it lasts, add "
        "replicas or RAM.",
        {"{{ingress}}": Metric("requests_held", process="ingress").now("ingress")},
        stacked=True,
    ),
    Graph(
        "Time held",
        "s",
        "Of the requests that were held. At max_hold_s, there are more conversations than fit.",
        _percentiles(Metric("hold_seconds", process="ingress")),
    ),
    Graph(
        "Rewritten prefixes",
        "percentunit",
        "Prompt tokens computed because this part of a conversation changed. GET /rewrites names "
        "the clients.",
        {"{{part}}": f"{_rewritten.rate('part')} / scalar({_prompt.rate()})"},
        stacked=True,
    ),
    Graph(
        "Routing time",
        "s",
        "Choosing replica and slot, for all replicas. It should be far below a first token's time.",
        _percentiles(Metric("routing_seconds", process="ingress")),
    ),
    Graph(
        "Index repairs",
        "ops",
        "Checks of the index after a stale prediction. A steady rate means blocks go too quickly.",
        {"{{ingress}}": Metric("index_repairs_total", process="ingress").rate("ingress")},
    ),
]

_ENGINES: list[Number | Graph] = [
    Graph(
        "Requests",
        "reqps",
        "Ended requests by status, on all replicas. 499 is a client that left.",
        {"{{status}}": _requests.rate("status")},
        stacked=True,
    ),
    Graph(
        "Batch and queue",
        "short",
        "Requests on each replica. Queues that last on all of them call for more replicas.",
        {
            "{{model}} {{replica}} running": Metric("requests_running").now(_EACH),
            "{{model}} {{replica}} waiting": Metric("requests_waiting").now(_EACH),
        },
    ),
    Graph(
        "Tokens computed",
        _TOKENS,
        "The engines' work. Recomputed tokens are work lost to preemption. ahead: while idle.",
        {
            "prompt": _prompt.rate(where='source="computed"'),
            "generated": Metric("generated_tokens_total").rate(),
            "recomputed": Metric("recomputed_tokens_total").rate(),
            "ahead": Metric("prefill_ahead_tokens_total").rate(),
        },
    ),
    Graph(
        "Preemptions",
        "ops",
        "Requests sent back to the queue. If it lasts, raise kv_cache_tokens or lower max_running.",
        {"{{model}} {{replica}}": Metric("preemptions_total").rate(_EACH)},
    ),
    Graph(
        "Time between tokens",
        "s",
        "On all replicas. It grows with the batch, and while long prompts are computed.",
        _percentiles(Metric("inter_token_seconds", process="ingress")),
    ),
    Graph(
        "Request time",
        "s",
        "From arrival to the end, on all replicas. It mostly follows the length of the replies.",
        _percentiles(Metric("request_seconds", process="ingress")),
    ),
    Graph(
        "Replicas answering",
        "none",
        "Each replica adds 1 while it answers scrapes. Its other lines have gaps when it does not.",
        {"{{model}} {{replica}}": Metric("replica_up").now(_EACH)},
        stacked=True,
    ),
]

_team_requests = Metric("team_requests_total", ("team", "status"), "ingress")
_team_tokens = Metric("team_tokens_total", ("team", "kind"))
_team_seconds = Metric("team_compute_seconds_total", ("team",))
_CACHED, _OF_PROMPTS = 'kind="cached"', 'kind=~"cached|computed"'

_TEAMS: list[Number | Graph] = [
    Graph(
        "Requests by team",
        "reqps",
        "Ended requests, on all replicas. This row is empty on a server without teams.",
        {"{{team}}": _team_requests.rate("team")},
        stacked=True,
    ),
    Graph(
        "Refusals by team",
        "reqps",
        "Requests that got a 4xx or a 503. 429 means that there was no room for the team.",
        {"{{team}} {{status}}": _team_requests.rate("team, status", _REFUSED)},
        stacked=True,
    ),
    Graph(
        "Tokens by team",
        _TOKENS,
        "Prompt tokens that were cached or computed, and generated tokens.",
        {"{{team}} {{kind}}": _team_tokens.rate("team, kind")},
    ),
    Graph(
        "Hit rate by team",
        "percentunit",
        "The share of a team's prompt tokens that were cached. Teams never share cached tokens.",
        {
            "{{model}} {{team}}": f"{_team_tokens.rate('model, team', _CACHED)}"
            f" / {_team_tokens.rate('model, team', _OF_PROMPTS)}"
        },
    ),
    Graph(
        "Share of computing time",
        "percentunit",
        "Each model's lines add up to 100%. Among teams that wait, they should follow the weights.",
        {"{{model}} {{team}}": _share_in_model(_team_seconds, "team", _team_seconds)},
    ),
    Graph(
        "Waiting by team",
        "short",
        "Requests in the replicas' queues. A team that always waits wants more than its share.",
        {"{{model}} {{team}}": Metric("team_requests_waiting", ("team",)).now("model, team")},
    ),
]

ROWS = {
    "Is it healthy, and is the cache working?": _OVERVIEW,
    "Tiers": _TIERS,
    "Routing and slots": _ROUTING,
    "Engines": _ENGINES,
    "Teams": _TEAMS,
}
