"""Keeping in touch with one agent: whether it can take a round, why not, and bringing it back."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

import grpc

from benchfarm.fleet import certificates, findings
from benchfarm.fleet.agent_client import AgentClient, RpcError
from benchfarm.fleet.enrolments import Enrolments
from benchfarm.fleet.identities import LOCAL_AGENT, Identity
from benchfarm.fleet.knocking import knock
from benchfarm.fleet.power import PowerSwitch
from benchfarm.rpc.coordinator_pb2 import Finding
from benchfarm.spec.inventory import DeviceSpec
from benchfarm_agent import __version__
from benchfarm_agent.rpc import agent_pb2 as pb
from benchfarm_agent.rpc.transport import Credentials

_log = logging.getLogger(__name__)
_GREET_WITHIN_S = 15
_ANSWERS_AT_ONCE_S = 1.5
_KNOCK_EVERY_S = 20
_LONGEST_PAUSE_S = 10
_CHECK_EVERY_S = 6 * 3600


class _Trouble(Exception):
    def __init__(self, finding: Finding, needs_mending: bool = False) -> None:
        self.finding = finding
        self.needs_mending = needs_mending


class AgentLink:
    """Call `keep` in a task of its own."""

    def __init__(self, name: str, enrolments: Enrolments, credentials: Credentials) -> None:
        self.name = name
        self.spec = DeviceSpec()
        self.agent: AgentClient | None = None
        self.greeting = pb.Greeting()
        self.capabilities: pb.Capabilities | None = None
        self.remarks: list[Finding] = []
        self.trouble: Finding | None = findings.silent()
        self.is_quarantined = False
        self.power = PowerSwitch(name)
        self.on_check: Callable[[], None] = lambda: None
        self.may_switch_power: Callable[[], bool] = lambda: False
        self._enrolments = enrolments
        self._credentials = credentials
        self._address: str | None = None
        self._down_since_s = time.monotonic()
        self._needs_mending = False
        self._rest_s = 0.0
        self._knocked_s = -math.inf
        self._doubts = 0
        self._checks = 0
        self._has_answered = False
        self._probes_afresh = False
        self._poked = asyncio.Event()
        self._next_check = asyncio.Event()
        self._check_done = asyncio.Event()

    @property
    def is_unchecked(self) -> bool:
        return self._checks == 0

    def configure(self, spec: DeviceSpec, address: str | None) -> None:
        """No address means that the device has left the inventory."""
        if (spec, address) != (self.spec, self._address):
            self.spec, self._address = spec, address
            self.poke()

    def poke(self) -> None:
        self._knocked_s = -math.inf
        self._poked.set()

    def doubt(self, finding: Finding | None = None) -> None:
        """No round is sent until the next check has passed."""
        self._doubts += 1
        self._go_down(finding or self.trouble or findings.silent())
        self.poke()

    def quarantine(self, reason: str, rest_s: float) -> None:
        _log.warning('"%s" is quarantined: %s', self.name, reason)
        self.is_quarantined, self._rest_s = True, rest_s
        self.doubt(findings.keeps_failing(reason))

    def patience_s(self) -> float:
        """How much longer its jobs wait for it."""
        if self.is_unchecked or self._has_answered or self._may_revive():
            return math.inf
        return 0 if self._needs_mending else self._down_since_s + self.spec.wait_s - time.monotonic()

    async def checked(self, within_s: float | None = None) -> None:
        """Wait for the end of the check that is under way, or else of the next."""
        await _first_of(self._check_done.wait(), within_s=within_s)

    async def refresh(self, thorough: bool = False, afresh: bool = False) -> None:
        """Check it now. Unless thorough, do not wait for a device that stays silent."""
        if self.is_unchecked:
            await self.checked()
            return
        done, self._probes_afresh = self._next_check, self._probes_afresh or afresh
        self.poke()
        await _first_of(done.wait(), within_s=None if thorough else _ANSWERS_AT_ONCE_S)
        if self._has_answered:
            await done.wait()

    def is_enrolled_as_before(self) -> bool:
        identity = self._identity()
        return self.agent is not None and identity is not None and self.agent.target[1] == identity.name

    async def keep(self) -> None:
        while True:
            if self._rest_s:
                rest_s, self._rest_s = self._rest_s, 0
                if not await self._switch_power():
                    await asyncio.sleep(rest_s)
            asked, self._next_check = self._next_check, asyncio.Event()
            self._poked.clear()
            await self._check()
            self._checks += 1
            self.on_check()
            asked.set()
            self._check_done.set()
            self._check_done = asyncio.Event()
            await self._pause()

    async def _check(self) -> None:
        doubts = self._doubts
        try:
            await self._examine()
        except _Trouble as trouble:
            self._go_down(trouble.finding)
            self._needs_mending = trouble.needs_mending
        except Exception as error:  # Whatever a board sends, the others go on, and it is tried again.
            _log.exception('cannot check "%s"', self.name)
            self._go_down(Finding(stops_jobs=True, cause=f"its check failed: {error}"))
        else:
            if doubts == self._doubts:
                if self.trouble and self._checks:
                    _log.info('"%s" is back', self.name)
                self.trouble, self.is_quarantined, self._needs_mending = None, False, False
        finally:
            self._has_answered = False

    async def _examine(self) -> None:
        identity, address = self._identity(), self._address
        if self.agent and not (self.agent.is_connected and identity and self.agent.target == (address, identity.name)):
            self._go_down(self.trouble or findings.silent())
            agent, self.agent = self.agent, None
            await agent.close()
        if address is None:
            raise _Trouble(findings.removed())
        if identity is None:
            raise _Trouble(findings.not_enrolled(self.name), needs_mending=True)
        self.agent = self.agent or AgentClient(address, identity.name, self._credentials)
        try:
            await self._converse(self.agent, identity)
        except RpcError as error:
            self._has_answered = False
            self._go_down(self.trouble or findings.silent())
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise _Trouble(findings.other_version(self.name, self.spec, "unknown"), needs_mending=True) from None
            if self.trouble and time.monotonic() - self._knocked_s < _KNOCK_EVERY_S:
                raise _Trouble(self.trouble) from None
            self._knocked_s = time.monotonic()
            outcome = await knock(address, identity.name, self._credentials)
            raise _Trouble(findings.unanswered(self.name, self.spec, address, outcome, str(error.details()))) from None

    async def _converse(self, agent: AgentClient, identity: Identity) -> None:
        request = pb.GreetRequest(cache_limit_bytes=math.ceil(self.spec.cache_gb * 1e9))
        greeting = self.greeting = await agent.calls.Greet(request, timeout=_GREET_WITHIN_S)
        self._has_answered = True
        self.remarks = list(findings.on_greeting(greeting))
        if greeting.version != __version__:
            raise _Trouble(findings.other_version(self.name, self.spec, greeting.version), needs_mending=True)
        if greeting.disk_problem:
            raise _Trouble(findings.bad_disk(greeting.disk_problem))
        if certificates.is_due(greeting.certificate_pem):
            renewed = certificates.renew(self._enrolments.keys, identity, greeting.certificate_pem)
            await agent.calls.Renew(pb.Certificate(pem=renewed), timeout=_GREET_WITHIN_S)
            _log.info('renewed the certificate of "%s"', self.name)
        # No deadline: it may wait for another farm's measurement, and the agent bounds each probe.
        afresh, self._probes_afresh = self._probes_afresh or self.is_quarantined, False
        self.capabilities = await agent.calls.Describe(pb.DescribeRequest(worker_env=self.spec.env, afresh=afresh))
        if self.is_quarantined and all(each.problem for each in self.capabilities.environments):
            raise _Trouble(next(findings.on_capabilities(self.name, self.spec, self.capabilities)))

    async def _pause(self) -> None:
        if self.trouble is None and self.agent:
            await _first_of(self._poked.wait(), self.agent.disconnection(), within_s=_CHECK_EVERY_S)
            return
        down_for_s = time.monotonic() - self._down_since_s
        if self._may_revive():
            if down_for_s > self.spec.wait_s:  # It hung while nobody needed it, and now gets the time to boot.
                self._down_since_s, down_for_s = time.monotonic(), 0
            self.is_quarantined = await self._switch_power()
        pause_s = min(max(down_for_s / 10, 0.1), _LONGEST_PAUSE_S) if self._address else _CHECK_EVERY_S
        await _first_of(self._poked.wait(), within_s=pause_s)

    def _may_revive(self) -> bool:
        """It used to work, and has been silent for longer than a reboot takes."""
        is_silent = self.agent is not None and not self.agent.is_connected and self.capabilities is not None
        is_lost = is_silent and time.monotonic() - self._down_since_s > self.spec.wait_s / 3
        return bool(self.spec.power_cycle) and is_lost and self.power.is_due() and self.may_switch_power()

    async def _switch_power(self) -> bool:
        if not (self.spec.power_cycle and self.may_switch_power()):
            return False
        await self.power.cycle(self.spec.power_cycle)
        return True

    def _go_down(self, finding: Finding) -> None:
        if self.trouble is None:
            self._down_since_s = time.monotonic()
        if finding != self.trouble:
            _log.warning('"%s": %s', self.name, finding.cause)
        self.trouble = finding

    def _identity(self) -> Identity | None:
        return LOCAL_AGENT if self.spec.is_local else self._enrolments.find("agent", self.name)


async def _first_of(*waits: Awaitable[object], within_s: float | None) -> None:
    # Not wait_for, which before Python 3.12 can swallow a cancellation.
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, timeout=within_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
