"""The routes for operators: health, metrics, replicas, slots, rewrites and the cache."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from operator import itemgetter
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from cache.profile import median_profile
from cache.shares import Team
from deployments.api.backends import Backend, Selection
from deployments.api.body import dump
from deployments.api.credentials import Caller
from deployments.api.errors import ApiError
from deployments.api.jobs import Services
from deployments.api.openai.description import ErrorReply, Health
from deployments.api.openai.endpoints import engine_request
from deployments.api.rewrites.tally import Row, Tally
from deployments.api.served_model import ServedModel
from deployments.api.transport import ComputedResponse
from deployments.ingress.pool import Pool
from deployments.ingress.scrape import Scraper
from deployments.ingress.siblings import Siblings
from deployments.protocol import EngineError, Request
from router.explanation import explain

_LOAD_FIELDS = (
    "num_running",
    "num_waiting",
    "queued_tokens",
    "free_blocks",
    "cached_blocks",
    "used_blocks",
)
_SHOWN_REWRITES = 100
_ANY_GENERATION_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"type": "object"}}},
    }
}


@dataclass(frozen=True)
class _RewriteRow(Row):
    model: str


def admin_routes(
    pools: Mapping[str, Pool], services: Services, scraper: Scraper, siblings: Siblings
) -> APIRouter:
    """With `?model=NAME`, a route keeps to that model."""
    routes = APIRouter(tags=["operations"])

    def named(model: str | None) -> list[Pool]:
        if model is None or model in pools:
            return [pool for pool in pools.values() if model in (None, pool.name)]
        (selection := Selection(services.backends, Caller())).choose(model)
        return [pools[selection.backend.model.name]]

    async def ask_all(model: str | None, method: str) -> list[tuple[Pool, str, Any]]:
        asked = named(model)
        answers = await asyncio.gather(*(pool.fleet.ask_all(method) for pool in asked))
        pairs = zip(asked, answers, strict=True)
        return [(pool, *answer) for pool, each in pairs for answer in each.items()]

    @routes.get("/health", responses={200: {"model": Health}, 503: {"model": Health | ErrorReply}})
    async def health(model: str | None = None) -> Response:
        """200 once all of some model's replicas have been ready, and while at least one is."""
        if model is not None and model not in pools:  # It needs no key, so it lists no names.
            raise ApiError("No model has this name.", "model", status=404, code="model_not_found")
        healthy = [pool.is_healthy for pool in named(model)]
        status = "ok" if all(healthy) else "degraded" if any(healthy) else "unavailable"
        body = {"status": status, "replicas": sum(len(pool.fleet.ready()) for pool in named(model))}
        return JSONResponse(body, 200 if any(healthy) else 503)

    @routes.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
    async def scrape() -> Response:
        """Prometheus text for the whole deployment."""
        return Response(await scraper.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.get("/replicas")
    async def replicas(model: str | None = None) -> dict[str, list[dict[str, Any]]]:
        """Each replica's model, place, load and blocks."""
        return {
            "replicas": [
                pool.fleet.members[replica_id].description
                | {name: getattr(load, name) for name in _LOAD_FIELDS}
                | {"indexed_blocks": len(index.device), "index_lag": max(0, seq - (index.seq or 0))}
                for pool, replica_id, (load, seq) in await ask_all(model, "load")
                if (index := pool.fleet.router.replicas.get(replica_id))
            ]
        }

    @routes.get("/slots")
    async def slots(model: str | None = None) -> dict[str, list[dict[str, Any]]]:
        """Each slot's model, replica, length, turns, lease and state."""
        return {
            "slots": [
                {"model": pool.name, "replica": replica_id} | slot
                for pool, replica_id, slots in await ask_all(model, "slots")
                for slot in slots
            ]
        }

    @routes.get("/rewrites", responses={200: {"model": dict[str, list[_RewriteRow]]}})
    async def rewrites(model: str | None = None) -> Response:
        """The clients and places that have lost the most tokens to rewritten prefixes."""
        answers, _ = await siblings.ask_all("own_rewrites")
        rows = []
        for pool in named(model):
            tally = Tally(row for answer in answers for row in answer.get(pool.name, ()))
            shown = (tally if answers else pool.rewrites).rows()[:_SHOWN_REWRITES]
            rows += [{"model": pool.name} | asdict(row) for row in shown]
        rows.sort(key=itemgetter("tokens", "last_seen"), reverse=True)
        return Response(dump({"rewrites": rows[:_SHOWN_REWRITES]}), media_type="application/json")

    @routes.get("/profile", responses={503: {"model": ErrorReply}})
    async def profile(model: str | None = None) -> dict[str, Any]:
        """What a step and a copy cost on a typical replica, for `warmslot simulate --profile`."""
        fleet = named(model)[0].fleet
        measured = {r.rates.profile: r for r in fleet.router.replicas.values() if r.rates.profile}
        if not measured:
            problem = "No replica has yet computed a prompt of 64 tokens and decoded an answer."
            raise ApiError(problem, status=503)
        replica = measured[steps := median_profile(measured)]
        description = fleet.members[replica.id].description
        limits = {name: description[name] for name in ("engine", "max_running", "max_batch_tokens")}
        copies = replica.rates.measured.items()
        return asdict(steps) | limits | {f"{name}_rate": 1 / each for name, each in copies if each}

    @routes.post("/route", openapi_extra=_ANY_GENERATION_BODY)
    async def route(team: str | None = None) -> Response:
        """Explain where a chat or completions body would go. Runs and changes nothing."""

        def build(data: dict[str, Any], model: ServedModel) -> Request:
            return engine_request(data, replace(model, team=Team(team)) if team else model, "asked")

        return ComputedResponse(services, build, decide)

    def decide(request: Request, backend: Backend) -> str:
        try:
            decision = pools[backend.model.name].fleet.decide(request)
        except EngineError as error:
            raise ApiError(str(error), status=503) from None
        return dump(explain(decision, backend.model.hasher.block_size))

    @routes.delete("/cache")
    async def clear(model: str | None = None) -> dict[str, list[str]]:
        """Clear every tier and the index."""
        fleets = [pool.fleet for pool in named(model)]
        asked = {replica_id for fleet in fleets for replica_id in fleet.ready()}
        cleared = list(chain(*await asyncio.gather(*(fleet.clear() for fleet in fleets))))
        if failed := sorted(asked.difference(cleared)):
            raise ApiError(f"These replicas were not cleared: {', '.join(failed)}.", status=503)
        return {"cleared": cleared}

    return routes
