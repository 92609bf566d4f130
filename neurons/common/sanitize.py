"""Others' text, made safe to show."""


def sanitize(text: str) -> str:
    """Such as a file's name, with nothing left that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
