"""Which devices a sweep selects."""

from fnmatch import fnmatchcase

from benchfarm.rpc.coordinator_pb2 import Device
from benchfarm.spec.errors import BadInput, Key, suggest
from benchfarm.spec.sweep import Selector


class Selection:
    def __init__(self, devices: list[Device]) -> None:
        self.chosen_as_free: dict[str, int] = {}
        self._devices = devices
        self._matched: dict[str, set[str]] = {}

    def select(self, selectors: list[Selector] | None, key: Key, among: list[Device] | None = None) -> list[Device]:
        among = self._devices if among is None else among
        if selectors is None:
            return among
        names = {name for index, each in enumerate(selectors) for name in self._select(each, (*key, index), among)}
        return [device for device in among if device.name in names]

    def _select(self, selector: Selector, key: Key, among: list[Device]) -> list[str]:
        names = {device.name for device in self._devices}
        for index, word in enumerate(selector.all or ()):
            names &= self._matches(word, (*key, "all", index))
        for index, word in enumerate(selector.excluded or ()):
            # A mistyped name would let jobs onto the very device that was to be spared.
            names -= self._matches(word, (*key, "not", index), may_be_none="*" in word)
        if not names:
            raise BadInput("no device meets all of this", "`farm devices` lists their labels.", key)
        found = [device for device in among if device.name in names]
        if selector.count is not None:
            if selector.count > len(found):
                message = f"{selector.count} devices are asked for, and {len(found)} match"
                raise BadInput(message, "Lower the count.", (*key, "count"))
            found = sorted(found, key=lambda device: (not device.status.is_open, device.status.queued_jobs))
            found = found[: selector.count]
            self.chosen_as_free |= {device.name: device.status.queued_jobs for device in found}
        return [device.name for device in found]

    def _matches(self, word: str, key: Key, may_be_none: bool = False) -> set[str]:
        if word not in self._matched:
            self._matched[word] = {each.name for each in self._devices if matches(word, [each.name, *each.labels])}
        if not self._matched[word] and not may_be_none:
            known = [each.name for each in self._devices] + [label for each in self._devices for label in each.labels]
            raise BadInput(f'no device matches "{word}"', suggest(word, known, "names and labels"), key)
        return self._matched[word]


def matches(word: str, name_and_labels: list[str]) -> bool:
    return word == "all" or any(word == own or fnmatchcase(own, word) for own in name_and_labels)
