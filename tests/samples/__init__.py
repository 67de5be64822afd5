"""Made-up messages in other systems' formats, as those systems would send them."""

import json
from pathlib import Path

_FOLDER = Path(__file__).parent

MATERIAL_PUBLISHED = (_FOLDER / "material-published.json").read_bytes()
CALCULATE_LABEL = (_FOLDER / "calculate-label.json").read_bytes()
ORDER_EVENTS = (_FOLDER / "orders.jsonl").read_bytes().splitlines()
"""One order from its placing to its delivery. The first places it, and the fifth packs it."""
OTHER_SYSTEMS = json.loads((_FOLDER / "other-systems.json").read_bytes())
"""A body and its AMQP properties, by the name of the system or format."""
