"""The digest by which journals and recordings know a request again. Stored files depend on it staying as it is."""

import hashlib
import json
from typing import Any


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
