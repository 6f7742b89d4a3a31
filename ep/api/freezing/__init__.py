"""Tells PyInstaller what a frozen application needs. It finds this folder through an entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
