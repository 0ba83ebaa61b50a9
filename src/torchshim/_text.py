"""Showing text that comes from users' files."""


def printable(text: str) -> str:
    """Escapes what a terminal would act on or could not encode, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
