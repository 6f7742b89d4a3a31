"""Installs and runs the wheels on each platform that has one, from one Debian machine on x86-64."""
