"""A topic exchange's rule for matching."""


def binds(binding_key: str, routing_key: str) -> bool:
    """In a binding key, * stands for one word and # for any number."""
    words = routing_key.split(".")
    matched = {0}  # each number of the key's words that the binding's parts so far could have taken
    for part in binding_key.split("."):
        if part == "#":
            matched = set(range(min(matched, default=len(words) + 1), len(words) + 1))
        else:
            matched = {count + 1 for count in matched if count < len(words) and part in ("*", words[count])}
    return len(words) in matched


def command_key(owner: str | None, type: str) -> str:
    """A command's routing key, unless its contract gives another."""
    return f"to.{owner}.{type}"


def could_bind_commands(binding_key: str) -> bool:
    """Whether it matches some command's routing key, which is "to.", its owner and its type."""
    words = binding_key.split(".")
    return words[0] in ("to", "*", "#") and (len(words) >= 3 or "#" in words)
