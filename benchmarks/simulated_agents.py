"""Many agents in one process, each with its own port and certificate: simulated_agents.py COUNT ROUND_SECONDS

Each kind of round runs once for real. From then on, an agent waits and returns that report. It prints the inventory,
and then for each line of input, when the rounds since the last one began and ended.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from google.protobuf.empty_pb2 import Empty

from benchfarm.fleet.enrolments import Enrolments
from benchfarm.home import Home
from benchfarm_agent.rpc.agent_pb2 import RoundEvent
from benchfarm_agent.rpc.agent_pb2_grpc import AgentServicer, add_AgentServicer_to_server
from benchfarm_agent.rpc.artifacts_pb2_grpc import add_ArtifactsServicer_to_server
from benchfarm_agent.rpc.transport import SERVER_OPTIONS
from benchfarm_agent.service.artifact_service import ArtifactService
from benchfarm_agent.service.capabilities import Environments
from benchfarm_agent.service.certificate import ServedCertificate
from benchfarm_agent.service.host_lock import HostLock
from benchfarm_agent.service.server import AgentService

import grpc  # isort: skip  (after our settings for it)

RECORDED = {}
BUSY = defaultdict(list)


class SimulatedAgent(AgentServicer):
    def __init__(self, name, real, capabilities, round_s):
        self.name, self.real, self.capabilities, self.round_s = name, real, capabilities, round_s

    async def Greet(self, request, context):
        return self.real.Greet(request, context)

    async def Describe(self, request, context):
        return self.capabilities

    async def ForgetRounds(self, request, context):
        return Empty()

    async def RunRound(self, request, context):
        start_s, kind = time.monotonic(), tuple(step.phase for step in request.round.steps)
        if kind not in RECORDED:
            events = await asyncio.to_thread(lambda: list(self.real.journal.follow(request.round)))
            if events[-1].HasField("missing"):
                yield events[-1]
                return
            RECORDED[kind] = [event for event in events if event.HasField("files")]
        yield RoundEvent(waiting=False)
        await asyncio.sleep(self.round_s)
        BUSY[self.name].append([start_s, start_s + self.round_s])
        for event in RECORDED[kind]:
            yield event


async def main(count, round_s):
    enrolments, state = Enrolments(Home.of_user().folder("keys")), Path("simulated").absolute()
    credentials = {f"board{n}": enrolments.credentials("agent", f"board{n}") for n in range(count)}
    lock, environments = HostLock(Path("simulated.lock")), Environments({})
    real = AgentService(state, environments, ServedCertificate(credentials["board0"], state), lock)
    capabilities, threads, servers, devices = environments.describe({}), ThreadPoolExecutor(4), [], {}
    for name, own in credentials.items():
        servers.append(grpc.aio.server(threads, options=SERVER_OPTIONS))
        add_AgentServicer_to_server(SimulatedAgent(name, real, capabilities, round_s), servers[-1])
        add_ArtifactsServicer_to_server(ArtifactService(real.cache, lock), servers[-1])
        devices[name] = {"host": "127.0.0.1", "port": servers[-1].add_secure_port("127.0.0.1:0", own.for_server())}
        await servers[-1].start()
    print(json.dumps({"devices": devices}), flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(BUSY), flush=True)
        BUSY.clear()
    await asyncio.gather(*(server.stop(None) for server in servers))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
