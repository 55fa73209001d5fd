"""The mode that makes tensors without data."""

from torch._subclasses.fake_tensor import FakeTensorMode


class FakeMode(FakeTensorMode):
    """Never pretends that a missing GPU is there.

    To pretend, a CUDA build of torch 2.11 installs a device guard for the whole process, and frees it when
    the installing thread ends. Captures run on threads that end, so the next use would crash.
    """

    @property
    def avoid_device_init(self) -> bool:
        return False
