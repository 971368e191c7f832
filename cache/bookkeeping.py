"""What all the tiers of one replica have in common."""

import threading
from dataclasses import dataclass, field

from cache.events import EventLog
from cache.eviction import Leases


@dataclass(frozen=True)
class Bookkeeping:
    # It guards the log, the leases and every table that says where KV is, the engine's too.
    # Nobody holds it while computing, copying or waiting for I/O.
    lock: threading.RLock = field(default_factory=threading.RLock)
    log: EventLog = field(default_factory=EventLog)
    leases: Leases = field(default_factory=Leases)
