"""A topic exchange's rule for matching."""


def binds(binding_key: str, routing_key: str) -> bool:
    """In a binding key, * stands for one word and # for any number."""
    words = routing_key.split(".")
    matched = {0}
    for part in binding_key.split("."):
        if part == "#":
            matched = set(range(min(matched, default=len(words) + 1), len(words) + 1))
        else:
            matched = {count + 1 for count in matched if count < len(words) and part in ("*", words[count])}
    return len(words) in matched
