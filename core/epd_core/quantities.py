"""Kubernetes' amounts of memory, such as 200Gi, 1.5T or 2e9."""

import math
import re
from decimal import Decimal

MIB, GIB = 2**20, 2**30
_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:([eE][-+]?[0-9]{1,2})|([kKMGTPE]i?|m))?")


def parse_bytes(quantity: object) -> int | None:
    """Returns None for what is no quantity."""
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        return None
    number, unit = Decimal(match[1] + (match[2] or "")), match[3]
    if unit == "m":
        return math.ceil(number / 1000)
    power = "KMGTPE".index(unit[0].upper()) + 1 if unit else 0
    return math.ceil(number * Decimal(1024 if unit and unit.endswith("i") else 1000) ** power)


def format_bytes(size_bytes: int) -> str:
    """Rounds up to whole MiB."""
    mib = -(-size_bytes // MIB)
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"
