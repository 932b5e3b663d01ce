"""A rack of pretend IPUs. A device of n IPUs is any aligned run of n, for n a power of two."""

from __future__ import annotations

import threading
import time
import weakref
from enum import Enum
from typing import Any

from ipuverify._device.emulator import IPUS_VARIABLE, SdkError, whole_number_setting

DeviceType = Enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim")
DeviceConnectionType = Enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = Enum("DeviceSelectionCriterion", "First Random")
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")

_attached: weakref.WeakSet[DeviceInfo] = weakref.WeakSet()


def _ipu_count() -> int:
    count = whole_number_setting(IPUS_VARIABLE)
    return 64 if count is None else count


# One thread may detach while another waits for a device.
_attaching = threading.RLock()


class DeviceInfo:
    def __init__(self, kind: DeviceType, ipus: range, number: int = 0, chip: str = "ipu21"):
        self.type = kind
        self.id = number
        self.numIpus = len(ipus)
        self.version = "emulated"
        self.ipuVersion = chip
        self.tilesPerIPU = {DeviceType.IpuModel: 4, DeviceType.Cpu: 1}.get(kind, 1472)
        self.driverIds = list(ipus)
        self.connectionType = DeviceConnectionType.Always
        self._timeout = 0.0

    @property
    def isAttached(self) -> bool:
        return self in _attached

    def attach(self) -> bool:
        """False if another device of this process holds one of the IPUs."""
        if self.type == DeviceType.OfflineIpu:
            raise SdkError("Cannot attach to an offline device")
        with _attaching:
            others = [
                d for d in _attached if d is not self and d.type == self.type == DeviceType.Ipu
            ]
            if any(set(other.driverIds) & set(self.driverIds) for other in others):
                return False
            _attached.add(self)
        return True

    def tryAttachUntilTimeout(self) -> bool:
        deadline = time.monotonic() + self._timeout
        while not self.attach() and time.monotonic() < deadline:
            time.sleep(0.1)
        return self.isAttached

    def detach(self) -> None:
        with _attaching:
            _attached.discard(self)

    def __enter__(self) -> DeviceInfo:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"Device Type:{self.type.name} (emulated) Device Id:{self.id} IPUs:{self.numIpus}"


class DeviceManager:
    _timeout = 0.0

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        DeviceManager._timeout = attachTimeout

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """Every device of that size, busy or free. Ids count single IPUs first, then pairs."""
        if deviceType != DeviceType.Ipu or numIpus < 1 or numIpus & (numIpus - 1):
            return []
        count = _ipu_count()
        first = sum(count >> size for size in range(numIpus.bit_length() - 1))
        devices = [
            DeviceInfo(deviceType, range(i * numIpus, (i + 1) * numIpus), first + i)
            for i in range(count // numIpus)
        ]
        for device in devices:
            device.connectionType, device._timeout = connectionType, self._timeout
        return devices

    def tryAcquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo | None:
        return _first_free(self.enumerateDevices(pattern, numIpus, DeviceType.Ipu, connectionType))

    def acquireAvailableDevice(self, numIpus: int = 1, *args: Any, **kwargs: Any) -> DeviceInfo:
        device = self.tryAcquireAvailableDevice(numIpus, *args, **kwargs)
        if device is None:
            raise SdkError(f"Failed to acquire device with {numIpus} IPUs")
        return device

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo | None:
        sizes = [1 << size for size in range(_ipu_count().bit_length())]
        lists = (self.enumerateDevices(pattern, n, DeviceType.Ipu, connectionType) for n in sizes)
        return _first_free([device for found in lists for device in found if device.id == id])

    def acquireDeviceById(self, id: int, *args: Any, **kwargs: Any) -> DeviceInfo:
        device = self.tryAcquireDeviceById(id, *args, **kwargs)
        if device is None:
            raise SdkError(f"Failed to acquire device with id {id}")
        return device

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, range(1), chip="<unknown-cpu>")

    def createIpuModelDevice(self, options: dict[str, Any]) -> DeviceInfo:
        ipus = range(int(options.get("numIPUs", 1)))
        return DeviceInfo(DeviceType.IpuModel, ipus, chip=options.get("ipuVersion", "ipu21"))

    def createOfflineIPUDevice(self, opts: dict[str, Any]) -> DeviceInfo:
        ipus = range(int(opts.get("numIPUs", 1)))
        return DeviceInfo(DeviceType.OfflineIpu, ipus, chip=opts.get("ipuVersion", "ipu21"))

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        return DeviceInfo(
            DeviceType.OfflineIpu, range(deviceInfo.numIpus), 0, deviceInfo.ipuVersion
        )

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        if not system.lower().startswith(("ipu-pod", "ipu-m2000", "bow-", "c600", "ipu2", "ipu1")):
            raise SdkError(f"Unknown system type {system!r}")
        return DeviceInfo(DeviceType.OfflineIpu, range(numIpus or 1))


def _first_free(devices: list[DeviceInfo]) -> DeviceInfo | None:
    on_demand = DeviceConnectionType.OnDemand
    return next((d for d in devices if d.connectionType == on_demand or d.attach()), None)
