"""The example chat server, with two workers on loopback: plain, under GPUEMU_WATCH=auto, and with three faults.

    pip install fastapi
    python -m benchmarks.live_server [--runs plain clean faulty]

Exits 1 unless replies are unchanged, the clean model has no alarm or gap, and just the planted layers are named.
"""

import argparse
import concurrent.futures
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

PLANTED = {"model.layers.6.post_attention_layernorm", "model.layers.17.mlp", "model.layers.25.self_attn"}
APPS = {
    "plain": "examples.chat_server",
    "clean": "examples.chat_server",
    "faulty": "benchmarks.faulty_chat_server",
}
MESSAGES = [
    "Name a planet.",
    "What is the capital of France?",
    "Count to five.",
    "Why is the sky blue, in short?",
]


def ask(port, message):
    body, headers = json.dumps({"message": message}).encode(), {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        urllib.request.Request(f"http://127.0.0.1:{port}/chat", body, headers), timeout=1800
    ) as answer:
        return json.load(answer)


def wait_until_idle(workers):
    def ticks():
        return sum(sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) for pid in workers)

    before = -100
    while (now := ticks()) - before > 30:
        before = now
        time.sleep(3)


def serve(run):
    """The replies to each message, from both workers, and what the server wrote."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", f"{APPS[run]}:app", "--workers", "2", "--port", str(port)]
    variables = {**os.environ, "GPUEMU_WATCH": "" if run == "plain" else "auto", "OMP_NUM_THREADS": "1"}
    replies, workers = set(), set()
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            [*command, "--timeout-worker-healthcheck", "600"], env=variables, stderr=log, stdout=log
        )
        try:
            while os.pread(log.fileno(), 1 << 20, 0).count(b"startup complete") < 2 and server.poll() is None:
                time.sleep(1)
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                while len(workers) < 2:
                    for message, answer in zip(
                        MESSAGES * 2, pool.map(lambda m: ask(port, m), MESSAGES * 2), strict=True
                    ):
                        replies.add((message, answer["reply"]))
                        workers.add(answer["worker"])
            wait_until_idle(workers)
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait()
            log.seek(0)
            said = [line for line in log.read().splitlines() if "gpuemu" in line or "Error" in line]
            print(f"== {run}", *sorted(replies), *said, sep="\n", flush=True)
    return replies, "\n".join(said)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", nargs="+", default=list(APPS), choices=list(APPS))
    results = {run: serve(run) for run in parser.parse_args().runs}
    wrong = {run: set(re.findall(r"gpuemu: (.+?) is wrong", said)) for run, (_, said) in results.items()}
    checks = {}
    if {"plain", "clean"} <= results.keys():
        checks["replies unchanged"] = results["plain"][0] == results["clean"][0]
    if "clean" in results:
        said = results["clean"][1]
        checks["clean model"] = not wrong["clean"] and "watching" in said and "never judged" not in said
    if "faulty" in results:
        checks["faults named"] = wrong["faulty"] == PLANTED
    print(checks)
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main())
