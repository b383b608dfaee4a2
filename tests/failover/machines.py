"""Nodes in network namespaces, on one bridge."""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request

LEVERET = os.environ["LEVERET_BIN"]
OLD_LEVERET = os.environ.get("LEVERET_OLD_BIN", LEVERET)
USER = PASSWORD = "tester"
MACHINES = 6


def run(command):
    subprocess.run(command, shell=True, check=True)


def eventually(is_done, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)


def peak_mebibytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def host(index):
    return f"10.77.0.{index + 1}"


def wire():
    run("ip link set lo up && ip link add hub type bridge")
    run("ip addr add 10.77.0.254/24 dev hub && ip link set hub up")
    for index in range(MACHINES):
        name = f"n{index}"
        run(f"ip netns add {name} && ip link add {name} type veth peer name eth0 netns {name}")
        run(f"ip link set {name} master hub up && ip -n {name} addr add {host(index)}/24 dev eth0")
        run(f"ip -n {name} link set eth0 up && ip -n {name} link set lo up")


class Cluster:
    def __init__(self, folder):
        self.folder, self.options, self.processes = folder, [], {}
        self.cores, self.memory_mebibytes = 1, 64
        (folder / "key").write_text("k" * 32)

    def data(self, index):
        return self.folder / f"n{index}"

    def log(self, index):
        return (self.folder / f"n{index}.log").read_text()

    def start(self, index, listed=range(3), name=None, binary=LEVERET):
        """With no nodes `listed`, it is a single broker."""
        command = (
            f"ip netns exec n{index} {binary} serve --cores {self.cores} --memory-limit {self.memory_mebibytes}MiB"
        )
        command += f" --data-dir {self.data(index)} --listen 0.0.0.0:5672 --http 0.0.0.0:15672"
        command += f" --default-user {USER} --default-pass {PASSWORD}"
        if listed:
            names = {it: f"n{it}" for it in listed} | {index: name or f"n{index}"}
            members = ",".join(f"{names[it]}={host(it)}:25672" for it in sorted(names))
            command += f" --node {names[index]} --cluster {members} --cluster-key-file {self.folder}/key"
        with open(self.folder / f"n{index}.log", "a") as log:
            self.processes[index] = subprocess.Popen([*command.split(), *self.options], stderr=log)

    def send(self, index, number):
        self.processes[index].send_signal(number)

    def end(self, index, number=signal.SIGKILL):
        self.send(index, number)
        status = self.processes.pop(index).wait(30)
        assert status == (-number if number == signal.SIGKILL else 0)

    def wipe(self, index):
        shutil.rmtree(self.data(index))

    def drop_packets(self, to, sender):
        rules = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }"
        run(f"ip netns exec n{to} nft '{rules}; add rule ip cut in ip saddr {host(sender)} drop'")

    def heal(self):
        for index in range(MACHINES):
            run(f"ip netns exec n{index} nft flush ruleset")

    def request(self, index, method, path, body=None):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{host(index)}:15672/api/{path}", body, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5) as answer:
            return answer.read()

    def get(self, index, path):
        return json.loads(self.request(index, "GET", path))

    def put(self, index, path, value):
        self.request(index, "PUT", path, json.dumps(value).encode())

    def serves(self, index):
        try:
            socket.create_connection((host(index), 5672), 1).close()
        except OSError:
            return False
        return True

    def is_whole(self):
        """Whether every node serves, and every queue has all its copies."""
        if not all(map(self.serves, self.processes)):
            return False
        try:
            first, count = min(self.processes), len(self.processes)
            running = [it["running"] for it in self.get(first, "nodes")]
            online = [len(it["online"]) for it in self.get(first, "queues")] if count > 1 else []
        except OSError:
            return False
        return running == [True] * count and all(it == 3 for it in online)

    def await_whole(self, seconds=60):
        for _ in range(2):
            eventually(self.is_whole, "a whole cluster", seconds)
            time.sleep(1)

    def close(self):
        self.heal()
        peaks = [peak_mebibytes(it.pid) for it in self.processes.values() if it.poll() is None]
        for process in self.processes.values():
            process.kill()
            process.wait()
        assert max(peaks, default=0) <= self.memory_mebibytes, f"the nodes have taken {peaks} MiB"
        for log in self.folder.glob("*.log"):
            assert "panicked" not in log.read_text(), log.read_text()[-2000:]
