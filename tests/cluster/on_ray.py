"""The scenarios of `test_ray.py`, each of which runs in a network namespace of its own."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import openai
import psutil

import jaxinfer
from tests.batch.tables import read_lines, reviews, write_lines
from tests.batch.test_resuming import command, rows_done
from tests.server.running import KEY, Server, wait_until

HEAD = "192.0.2.1"
OTHER = "192.0.2.2"
SMALL_NODE = "--object-store-memory 200000000 --disable-usage-stats"


def shell(script):
    subprocess.run(script, shell=True, check=True, stdout=subprocess.DEVNULL)


def add_interface():
    """A pair of interfaces that lead only to each other."""
    shell("ip link add name head type veth peer name other")
    shell(f"ip addr add {HEAD}/24 dev head && ip link set dev head up")
    shell(f"ip addr add {HEAD}/32 dev lo")  # the pair vanishes with the other node, and the head must keep its address


def start_head(cpus):
    add_interface()
    options = f"--node-ip-address {HEAD} --port 6379 --num-cpus {cpus} --include-dashboard false {SMALL_NODE}"
    os.environ["RAY_AUTH_MODE"] = "token"
    shell(f"ray get-auth-token --generate && ray start --head {options}")


def start_other_node():
    """Returns the process whose end is the end of the node."""
    script = f"""read _ && ip link set lo up && ip addr add {OTHER}/24 dev other && ip link set dev other up
        ray start --address {HEAD}:6379 --node-ip-address {OTHER} --num-cpus 1 {SMALL_NODE} &&
        touch joined && sleep 1d"""
    isolated = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
    node = subprocess.Popen([*isolated, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    wait_until(lambda: psutil.Process(node.pid).children())
    shell(f"ip link set dev other netns {node.pid}")
    node.stdin.write(b"\n")
    node.stdin.close()
    wait_until(Path("joined").exists)
    return node


def local_job(tiny):
    """A Ray that jaxinfer starts listens only on loopback, and tries to reach nothing."""
    add_interface()
    shell(f"ip link set dev other up && ip route add default via {OTHER}")
    write_lines("in.jsonl", reviews(300))
    subprocess.run(command(tiny, "whole.jsonl"), check=True)
    job = subprocess.Popen([*command(tiny, "out.jsonl"), "--ray", "local"])
    addresses = set()
    while job.poll() is None:
        for connection in psutil.net_connections("tcp"):
            addresses |= {address.ip for address in (connection.laddr, connection.raddr) if address}
        time.sleep(0.2)
    assert job.returncode == 0
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, addresses
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()

    from jaxinfer.cluster.connection import connected_to

    settings = jaxinfer.BatchSettings(template="{title}: {review}", sampling={"max_tokens": 4, "temperature": 1})
    load = functools.partial(jaxinfer.LLM, tiny, draft="none", throughput=True)
    with connected_to("local"):
        import ray

        mapped = ray.data.from_items(reviews(300)).map_batches(
            jaxinfer.RowMapper, fn_constructor_args=[load, settings], batch_size=100, batch_format="pyarrow", num_cpus=1
        )
        assert sorted(map(str, mapped.take_all())) == sorted(map(str, read_lines("whole.jsonl")))


def job_that_loses_a_node(tiny):
    rows = 4000
    write_lines("in.jsonl", reviews(rows))
    subprocess.run(command(tiny, "whole.jsonl"), check=True)
    start_head(cpus=1)
    node = start_other_node()
    job = subprocess.Popen([*command(tiny, "out.jsonl"), "--ray", f"{HEAD}:6379"])
    wait_until(lambda: job.poll() is not None or rows_done("out.jsonl") >= rows // 2, seconds=300)
    assert any("_Actor" in " ".join(child.cmdline()) for child in psutil.Process(node.pid).children(recursive=True))
    node.kill()
    assert rows_done("out.jsonl") < rows
    assert job.wait(240) == 0
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def cached_tokens_of_conversations(client):
    def converse(number):
        messages = [{"role": "system", "content": "Be brief, and be kind to all."}]
        cached = 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{number} asks for the {turn}th time"})
            reply = client.chat.completions.create(model="m", messages=messages, max_tokens=4, temperature=0)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            cached += reply.usage.prompt_tokens_details.cached_tokens
        return cached, messages

    with ThreadPoolExecutor(4) as users:
        counts, conversations = zip(*users.map(converse, range(24)), strict=True)
    return sum(counts), conversations


def load_reporting(tiny):
    """Loads the model in a replica, and leaves a file with the replica's facts. A file "slow" slows its steps."""
    from ray import serve

    from jaxinfer.engine import scheduler
    from jaxinfer.host import available_memory, usable_cpus

    home = Path.home()
    (home / f"replica-{serve.get_replica_context().replica_id.unique_id}").write_text(str(os.getpid()))
    assert usable_cpus() == 1 and available_memory() < psutil.virtual_memory().total / 2
    llm = jaxinfer.LLM(tiny, draft="none", max_batch=2, cache_tokens=16384)
    scheduler.MAX_STEPS_PER_RUN = 1
    step = llm.engine.step

    def slowed():
        time.sleep(0.05 * (home / "slow").exists())
        step()

    llm.engine.step = slowed
    return {"m": llm}


def serving(tiny):
    with Server(Path(), "-m", tiny, "--draft", "none", "--max-batch", 2, "--cache-tokens", 16384) as single:
        cached_alone, expected = cached_tokens_of_conversations(single.client)

    start_head(cpus=2)
    import ray
    from ray import serve

    ray.init(f"{HEAD}:6379", log_to_driver=False)
    options = jaxinfer.ServerOptions(api_keys=[KEY])
    serve.run(jaxinfer.build_deployment(lambda: load_reporting(tiny), options, replicas=2, cpus_per_replica=1))
    url = "http://127.0.0.1:8000/v1"
    client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
    assert httpx2.get(f"{url}/models").status_code == 401

    cached, conversations = cached_tokens_of_conversations(client)
    print(f"Cached tokens: {cached} on two replicas, and {cached_alone} on one server")
    assert conversations == expected and cached >= 0.9 * cached_alone > 0

    pids = {path.name.removeprefix("replica-"): int(path.read_text()) for path in Path().glob("replica-*")}
    responses = [client.responses.create(model="m", input=f"{n}", max_output_tokens=4) for n in range(16)]
    by_replica = {name: [r.id for r in responses if r.id.startswith(f"resp_{name}")] for name in pids}
    assert len(by_replica) == 2 and all(by_replica.values())
    for response in responses:
        assert client.responses.retrieve(response.id).output_text == response.output_text
        client.responses.create(model="m", input="More", previous_response_id=response.id, max_output_tokens=2)

    def open_stream(replica):
        earlier = by_replica[replica][0]
        options = {"previous_response_id": earlier, "max_output_tokens": 150, "stream": True}
        stream = client.responses.create(model="m", input="Go on", **options)
        next(stream)
        return stream

    Path("slow").touch()
    killed, spared = pids
    open_stream(spared).close()  # a client that leaves
    doomed, surviving = open_stream(killed), open_stream(spared)
    os.kill(pids[killed], signal.SIGKILL)
    events = []
    with contextlib.suppress(openai.APIError, httpx2.HTTPError):
        events += [event.type for event in doomed]
    assert "response.incomplete" not in events
    assert [*surviving][-1].response.usage.output_tokens == 150
    Path("slow").unlink()
    assert cached_tokens_of_conversations(client)[1] == expected
    assert client.responses.retrieve(by_replica[spared][0])
    lost = httpx2.get(f"{url}/responses/{by_replica[killed][0]}", headers={"Authorization": f"Bearer {KEY}"})
    assert lost.status_code == 404


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    globals()[sys.argv[1]](sys.argv[2])
