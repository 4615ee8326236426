"""The service's routes."""

import contextlib
import sqlite3
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse

from apir.tune.online.settings import Advice, hyperparameters
from apir.tune.online.tuner import Tuner
from apir.tune.service.door import Door
from apir.tune.service.messages import Order, Question, Registration, Report, parse
from apir.tune.service.store import Store


def make_app(store: Store, token: str | None, host: str) -> FastAPI:
    admitted, router = Depends(Door(token, host).admit), APIRouter(prefix="/api/v1")

    @router.post("/register_tensors")
    def register_tensors(body: Annotated[bytes, admitted]) -> JSONResponse:
        message = parse(body, Registration)
        with store.tuner(message.model_name, message.model(), replaces=not message.job_id) as tuner:
            return _reply(tuner.register(message.job_id), tuner)

    @router.post("/report_metrics")
    def report_metrics(body: Annotated[bytes, admitted]) -> dict[str, Any]:
        message = parse(body, Report)
        with store.tuner(message.model_name) as tuner:
            message.check_against(tuner.model)
            was_open = tuner.chosen is None
            setting = message.hyperparameters.over(tuner.last_told(message.job_id, message.train_iter))
            tuner.report(message.job_id, message.train_iter, setting, message.speed)
        if was_open and tuner.chosen is not None:
            _announce(message.model_name, tuner)
        return {}

    @router.post("/ask_hyperparameters")
    def ask_hyperparameters(body: Annotated[bytes, admitted]) -> JSONResponse:
        message = parse(body, Question)
        with store.tuner(message.model_name) as tuner:
            return _reply(tuner.ask(message.job_id, message.rank, message.train_iter), tuner)

    @router.post("/report_tensor_execution_order")
    def report_tensor_execution_order(body: Annotated[bytes, admitted]) -> dict[str, Any]:
        message = parse(body, Order)
        names = message.names()
        for model in [message.model_name] if message.model_name else store.anonymous_with(names):
            with store.tuner(model) as tuner:
                tuner.note_order(names)
        return {}

    @router.get("/health_check", dependencies=[admitted])
    async def health_check() -> dict[str, Any]:
        return {"status": "ok"}

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(router)
    app.add_exception_handler(sqlite3.Error, _cannot_store)
    return app


def _reply(advice: Advice, tuner: Tuner) -> JSONResponse:
    recommended = hyperparameters(advice.setting, tuner.ordered)
    return JSONResponse({"recommended_hyperparameters": recommended, "is_autotune_completed": advice.is_final})


def _announce(name: str, tuner: Tuner) -> None:
    """Nobody may be reading any more."""
    with contextlib.suppress(OSError):
        print(f"{name!a}: {tuner.advice.setting}", flush=True)


def _cannot_store(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": f"the state cannot be read or stored: {error}"}, 503)
