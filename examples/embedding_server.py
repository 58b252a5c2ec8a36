"""An embedding service that starts from a saved file, and never compiles while it serves.

    pip install sentence-transformers uvicorn
    fxsplit build sentence-transformers/all-MiniLM-L6-v2 -o model.fxsplit
    OMP_NUM_THREADS=1 uvicorn --app-dir examples embedding_server:app --workers 2
    curl localhost:8000/embed -d '["A sentence.", "Another one."]'

MODEL and FXSPLIT_FILE name another model and file. GET /stats counts the calls of one worker.
"""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from sentence_transformers import SentenceTransformer

import fxsplit_backend as fxsplit

MOST_BYTES = 1 << 20

model = SentenceTransformer(os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2"))
fxsplit.load(model, os.environ.get("FXSPLIT_FILE", "model.fxsplit"), {"on_miss": "eager"})

Message = dict[str, Any]


async def app(
    scope: Message,
    receive: Callable[[], Awaitable[Message]],
    send: Callable[[Message], Awaitable[None]],
) -> None:
    if scope["type"] == "lifespan":
        await receive()
        with fxsplit.record() as report:
            scope["state"]["report"] = report
            model.encode(["The engine starts before the first request."])
            await send({"type": "lifespan.startup.complete"})
            await receive()
        return await send({"type": "lifespan.shutdown.complete"})
    status, answer = await respond(scope, receive)
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(answer).encode()})


async def respond(scope: Message, receive: Callable[[], Awaitable[Message]]) -> tuple[int, Any]:
    if (scope["method"], scope["path"]) == ("GET", "/stats"):
        graphs = scope["state"]["report"].to_dict()["graphs"]
        calls = [piece["calls"] for graph in graphs for piece in graph["pieces"] if piece["target"]]
        counts = {where: sum(c[where] for c in calls) for where in ("engine", "host")}
        return 200, {"worker": os.getpid(), **counts}
    if (scope["method"], scope["path"]) != ("POST", "/embed"):
        return 404, {"error": "POST a JSON list of texts to /embed"}
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        body += (message := await receive()).get("body", b"")
        if len(body) > MOST_BYTES:
            return 413, {"error": f"a request has at most {MOST_BYTES:,} bytes"}
    try:
        texts = json.loads(body)
    except (ValueError, RecursionError) as error:
        return 400, {"error": f"the body is not JSON: {error}"}
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return 400, {"error": "the body has to be a list of texts"}
    return 200, (await asyncio.to_thread(model.encode, texts)).tolist()
