from types import SimpleNamespace

import fake_device
import numpy as np

Event = fake_device.Event
pagelocked_empty = np.empty


def init():
    pass


def get_driver_version():
    return 10020


def mem_get_info():
    return 2**30, 2**31


def Device(index):
    return SimpleNamespace(
        name=lambda: "Fake GPU",
        compute_capability=lambda: fake_device.CAPABILITY,
        pci_bus_id=lambda: fake_device.PCI_ADDRESS,
        total_memory=lambda: 2**31,
        retain_primary_context=lambda: SimpleNamespace(push=lambda: None, pop=lambda: None),
    )


def Stream():
    return SimpleNamespace(handle=1, synchronize=fake_device.synchronize)


class mem_alloc:
    def __init__(self, size):
        self._address = fake_device.allocate(size)

    def __int__(self):
        return self._address

    def free(self):
        del fake_device.memory[self._address]


def memcpy_htod_async(address, host, stream):
    fake_device.copy(address, host.ctypes.data, host.nbytes)


def memcpy_dtoh_async(host, address, stream):
    fake_device.copy(host.ctypes.data, address, host.nbytes)


def memcpy_dtod_async(target, source, size, stream):
    fake_device.copy_within(target, source, size)


def memset_d8_async(address, byte, size, stream):
    fake_device.fill(address, byte, size)
