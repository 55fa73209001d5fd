"""The workloads that $WORKLOADS names, batched by hand, under the peer and settings that $PEER holds."""

import json
import os

import msgspec
import numpy as np
import torch
from benchmarks import workloads
from benchmarks.apps import images

NAMES = os.environ["WORKLOADS"].split()
PEER = json.loads(os.environ["PEER"])
HOST, PORT = "127.0.0.1", int(os.environ["PORT"])


def handler(name):
    """From a list of request bodies to a list of results."""
    if name == "mlp":
        model = workloads.mlp()

        def run(bodies):
            rows = np.array([msgspec.json.decode(body)["x"] for body in bodies], np.float32)
            return model(torch.from_numpy(rows)).tolist()

    elif name == "embed":
        tokenize, embed = workloads.minilm()

        def run(bodies):  # padding texts of mixed length to one batch is slower than this
            return [embed(tokenize(msgspec.json.decode(body)["text"])).tolist() for body in bodies]

    else:
        model = images.resnet() if name == "resnet" else images.thumbnails

        def run(bodies):
            return model(
                torch.from_numpy(np.stack([np.frombuffer(body, np.uint8) for body in bodies]))
            ).tolist()

    return torch.inference_mode()(run)


def encoded(result):
    return msgspec.json.encode({"result": result})


def batch_size(name):
    return 1 if name == "embed" else PEER["batch"]


if PEER["kind"] == "mosec":
    import mosec

    class Worker(mosec.Worker):
        def __init__(self):
            self.handle = handler(os.environ["WORKLOAD"])

        def deserialize(self, data):
            return data

        def forward(self, data):
            return self.handle(data) if isinstance(data, list) else self.handle([data])[0]

        def serialize(self, data):
            return encoded(data)

    def main():
        limits = {"CAPACITY": "4096", "TIMEOUT": "60000", "LOG_LEVEL": "error"}
        options = {"ADDRESS": HOST, "PORT": str(PORT), **limits}
        os.environ |= {f"MOSEC_{name}": value for name, value in options.items()}
        server, count = mosec.Server(), PEER["workers"]
        for name in NAMES:
            env, route = [{"WORKLOAD": name}] * count, f"/v1/functions/{name}"
            server.append_worker(Worker, count, batch_size(name), max_wait_time=1, env=env, route=route)
        server.run()

elif PEER["kind"] == "litserve":
    import litserve

    class Api(litserve.LitAPI):
        """For the JSON workloads."""

        def setup(self, device):
            self.handle = handler(self.api_path.rpartition("/")[2])

        def decode_request(self, request):
            return msgspec.json.encode(request)

        def predict(self, x):
            return self.handle(x) if isinstance(x, list) else self.handle([x])[0]

        def encode_response(self, output):
            return {"result": output}

    def main():
        apis = [Api(batch_size(name), 0.001, f"/v1/functions/{name}") for name in NAMES]
        server = litserve.LitServer(apis, "cpu", 1, PEER["workers"], timeout=60, fast_queue=True)
        server.run(HOST, PORT, num_api_servers=2, log_level="warning", generate_client_file=False)

else:
    import fastapi
    import uvicorn

    def app():
        api, handlers = fastapi.FastAPI(), {name: handler(name) for name in NAMES}

        # Async, so that each worker runs one call at a time, which is faster than FastAPI's thread pool.
        @api.post("/v1/functions/{name}")
        async def call(name: str, request: fastapi.Request):
            body = encoded(handlers[name]([await request.body()])[0])
            return fastapi.Response(body, media_type="application/json")

        return api

    def main():
        options = {"workers": PEER["workers"], "log_level": "warning", "timeout_worker_healthcheck": 60}
        uvicorn.run("benchmarks.apps.peer:app", factory=True, host=HOST, port=PORT, **options)


if __name__ == "__main__":
    print(f"http://{HOST}:{PORT}", flush=True)
    main()
