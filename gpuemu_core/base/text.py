"""Other people's text, made safe to show."""


def visible(text: object) -> str:
    """On one line, with control characters, direction marks and surrogates spelled out."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
