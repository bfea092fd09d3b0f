"""The route that unloads one of several models."""

from fastapi import APIRouter, Request, Response

from radixlm.server.serialization import Json
from radixlm.server.served_models import models_of

routes = APIRouter()


@routes.post("/unload_model")
async def unload_model(request: Request) -> Response:
    """It also gives up whatever admin routes have changed in the model."""
    models = models_of(request)
    model = models.find(request.query_params.get("model"))
    await models.unload(model)
    return Json({"message": f"{model.name} is unloaded.", "status": "ok"})
