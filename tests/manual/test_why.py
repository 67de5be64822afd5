"""One script really loses a message, and the other does not."""

import sys

from tests.manual.reader import Reader, page
from tests.servers import forget_later


def test_the_scripts_print_what_the_page_shows(tmp_path, rabbitmq, namespace):
    for queue in ("orders", "warehouse"):
        forget_later(rabbitmq, f"{namespace}.{queue}")
    text = page("why.md", {'"why': f'"{namespace}'})
    with Reader(tmp_path, sys.executable, BROKER_URL=rabbitmq) as reader:
        reader.follow(text)
        assert reader.terminals[""].screen.count("The warehouse heard of") == 4
