"""What the checks of one device share."""

import weakref

from gingham.checks.audit_cache import AuditCache
from gingham.checks.budget import Budget
from gingham.checks.history import History
from gingham.checks.reliability import Reliability
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable


class Records:
    def __init__(self, device: Device, reliability: Reliability) -> None:
        self.strict, self.reliability = device.settings.check == "strict", reliability
        self.budget, self.passed = Budget(), AuditCache(device)
        self.histories = weakref.WeakKeyDictionary[Executable, History]()
