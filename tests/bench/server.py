"""Run 10,000 jobs through a server, and time `ps` and the page's requests as the finished ones pile up."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

# (module (memory (export "memory") 1) (func (export "_start")))
GUEST = bytes.fromhex(
    "0061736d01000000010401600000030201000503010001071302066d656d6f72790200065f737461727400000a040102000b"
)
FORM = b"".join(
    [
        b'--part\r\nContent-Disposition: form-data; name="request"\r\n\r\n{"name": "empty", "memory_bytes": 1}\r\n',
        b'--part\r\nContent-Disposition: form-data; name="program"\r\n\r\n' + GUEST + b"\r\n--part--\r\n",
    ]
)
TARGET_MS, MOST_GROWTH_MIB = 100, 8
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def measure(fthost: Path, url: str, token: str, jobs: int) -> bool:
    def ask(path: str, body: bytes | None = None) -> bytes:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "multipart/form-data; boundary=part"}
        with DIRECT.open(urllib.request.Request(url + path, body, headers)) as answer:
            return answer.read()

    def metric(series: str) -> int:
        return int(re.search(re.escape(series) + r" (\d+)", ask("/metrics").decode())[1])

    def ps() -> None:
        environment = os.environ | {"FTHOST_SERVER": url, "FTHOST_TOKEN": token}
        subprocess.run([fthost, "ps"], env=environment, check=True, stdout=subprocess.DEVNULL)

    files = [f"/page/{file.name}" for file in (Path(__file__).parents[2] / "host/server/page").iterdir()]
    page = ["/", *files, "/v1/status", "/v1/jobs", "/v1/jobs?active=true", "/v1/listing"]
    print("| Finished jobs | ps, ms | All the page's requests, ms | Server, MiB |\n|---|---|---|---|")
    rows = []
    for count in range(1, jobs + 1):
        ask("/v1/jobs", FORM)
        while count % 50 == 0 and json.loads(ask("/v1/jobs?active=true&limit=1"))["jobs"]:
            time.sleep(0.05)
        if count % (jobs // 10) == 0:
            finished = metric('fthost_jobs_ended_total{state="succeeded"}')
            resident = metric("fthost_server_resident_bytes") / 2**20
            rows.append((finished, milliseconds(ps), milliseconds(lambda: [ask(path) for path in page]), resident))
            print("| {} | {:.0f} | {:.0f} | {:.1f} |".format(*rows[-1]), flush=True)
    finished, ps_ms, page_ms, resident = rows[-1]
    return finished == jobs and max(ps_ms, page_ms) <= TARGET_MS and resident - rows[0][3] <= MOST_GROWTH_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=10_000, help="a multiple of 500")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as state:
        add = [arguments.fthost, "tenant", "add", "bench", "--state", state, "--memory", "1GiB"]
        token = subprocess.check_output(add, text=True).strip()
        serve = [arguments.fthost, "serve", "--state", state, "--listen", "127.0.0.1:0", "--device", "cpu", "--json"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                met = measure(arguments.fthost, json.loads(server.stdout.readline())["url"], token, arguments.jobs)
            finally:
                server.terminate()
    sys.exit(0 if met else f"The targets are {TARGET_MS} ms, and growth of at most {MOST_GROWTH_MIB} MiB.")


if __name__ == "__main__":
    main()
