"""Writes a rendered report."""

from pathlib import Path


def write_page(path: Path, html: str) -> None:
    # The names of files can hold bytes that are not Unicode.
    path.write_text(html, encoding="utf-8", errors="replace")
